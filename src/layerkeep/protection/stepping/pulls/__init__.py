"""The implicit update that follows a step of SGD or Adam: one file for each form of term, and their tools."""
