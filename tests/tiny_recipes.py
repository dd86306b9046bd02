"""Recipes on the embedded digits that run in a fraction of a second."""

import tomllib

from layerkeep.apps.research.runs.recipe_file import override, parse_recipe

TINY_TOML = """
[data]
name = "digits"
stream = "permuted"
scenario = "domain"
tasks = 3

[model]
name = "mlp"
hidden = [32]

[training]
lr = 0.05
batch_size = 128
steps = 30
"""


def tiny_recipe(overrides=None):
    return override(parse_recipe(tomllib.loads(TINY_TOML)), overrides or {})


def class_recipe(overrides=None):
    """The digits as three tasks of three new classes."""
    data = {"name": "digits", "scenario": "class", "tasks": 3, "increment": 3, "train_per_class": 40}
    return tiny_recipe({"data": data, "training.batch_size": 32} | (overrides or {}))
