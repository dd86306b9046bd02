"""Teaching a classifier one more set of data, as `layerkeep learn` does."""
