"""How large a recipe may be, and what it may ask for. Stored runs are not held to these limits."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from layerkeep.apps.research.runs.recipe import Recipe
from layerkeep.data.encoders import MAX_IMAGE_SIZE, MAX_TOKENS
from layerkeep.system.errors import LayerkeepError

MAX_RECIPE_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_WEIGHTS = 500_000_000
_MAX_HIDDEN_LAYERS = 100
_MAX_COUNT = 10**9
_MAXIMA = {
    "data.image_size": MAX_IMAGE_SIZE,
    "data.max_length": MAX_TOKENS,
    "data.tasks": 10_000,
    "model.hidden": 65_536,
    "model.width": 1024,
    "method.rank": 4096,
    "method.replayed": 65_536,
}
# tomllib needs time and memory that grow with the square of a dotted key's parts.
LONG_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*){{{MAX_DEPTH}}}""")


def too_deep(source: object) -> LayerkeepError:
    return LayerkeepError(f"{source} is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def check_depth(value: Any, source: object, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise too_deep(source)
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            check_depth(inner, source, depth + 1)


def check_sizes(recipe: Recipe) -> None:
    if len(getattr(recipe.model, "hidden", ())) > _MAX_HIDDEN_LAYERS:
        raise LayerkeepError(f"model.hidden may list at most {_MAX_HIDDEN_LAYERS} layers. Shorten it.")
    for name, table in recipe.model_dump(exclude={"seed": True, "data": {"class_order"}}).items():
        for key, value in (table or {}).items():
            most = _MAXIMA.get(f"{name}.{key}", _MAX_COUNT)
            for number in value if isinstance(value, list) else [value]:
                if isinstance(number, int) and number > most:
                    raise LayerkeepError(f"{name}.{key} may be at most {most:,}, not {number}. Lower it.")


def check_weights(build: Callable[[], nn.Module]) -> None:
    with torch.device("meta"):
        count = sum(weight.numel() for weight in build().parameters())
    if count > MAX_WEIGHTS:
        raise LayerkeepError(
            f"The network would have {count:,} weights, and a built-in one may have at most {MAX_WEIGHTS:,}. "
            "Lower model.hidden, model.width or data.image_size."
        )
