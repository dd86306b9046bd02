"""Comparing continual learning methods: the methods, single runs, and sweeps of runs."""
