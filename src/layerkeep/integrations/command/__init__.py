"""`layerkeep protect`. `launching` runs the command, whose Python processes begin in `startup`."""
