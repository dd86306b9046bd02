"""Recipes, the task loop, metrics and run folders."""
