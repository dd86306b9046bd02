"""What we know of PEFT, without importing it: `names`, `layers`, `variants`, `merging` and `four_bits`."""
