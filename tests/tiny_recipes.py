"""Recipes on the embedded digits that run in a fraction of a second."""

import tomllib

from layerkeep.experiments.recipe_file import override, parse_recipe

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
