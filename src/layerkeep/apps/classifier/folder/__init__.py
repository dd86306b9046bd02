"""The folder that holds the versions of a classifier."""
