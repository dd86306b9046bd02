"""The classifier of `layerkeep learn`, from its data to its export."""
