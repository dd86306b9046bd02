"""Programs that are built on the core: the classifier of `layerkeep learn`, and the research harness."""
