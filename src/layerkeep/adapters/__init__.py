"""What we know of PEFT, which is never imported here: the `names` that it gives, and its adapted `layers`."""
