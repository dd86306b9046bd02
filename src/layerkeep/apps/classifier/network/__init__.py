"""A backbone with named classes, and the pretrained models that it starts from."""
