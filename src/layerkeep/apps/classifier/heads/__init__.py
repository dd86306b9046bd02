"""Classifiers on a backbone's features."""
