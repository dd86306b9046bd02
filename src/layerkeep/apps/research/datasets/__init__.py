"""The data sets of recipes, and the streams of tasks that are made of them."""
