"""What we know of PEFT, without importing it: its `names`, `layers` and `variants`, and `merging`."""
