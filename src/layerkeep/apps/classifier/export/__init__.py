"""A version of a classifier as files that need no layerkeep."""
