"""Finding the outputs in what a model returned, and laying several of them side by side."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from layerkeep.calling.likelihoods import AND
from layerkeep.system.errors import LayerkeepError

_INSIDES = ("hidden", "attention", "loss")
_FEWEST_IN_AN_EMBEDDING = 4


def all_outputs(result: Any) -> list[Tensor]:
    """The tensors of a tuple or a mapping, but for losses and what is named as the model's insides."""
    if isinstance(result, Mapping):
        result = [part for key, part in result.items() if not any(word in str(key) for word in _INSIDES)]
    parts = result if isinstance(result, tuple | list) else [result]
    return [part for part in parts if isinstance(part, Tensor) and part.is_floating_point() and part.ndim]


def aligned(parts: Sequence[Tensor], likelihood: str) -> list[Tensor]:
    """Each as [samples, positions, values]. What is said of a whole sample holds at all its positions."""
    names = likelihood.split(AND)
    if len(parts) != len(names):
        raise LayerkeepError(
            f"likelihood={likelihood!r} is for {len(names)} outputs, and the model gives {len(parts)}. Name "
            "one for each, or pass forward= that returns those that count."
        )
    shaped = [part if part.ndim == 3 else part.reshape(len(part), 1, -1) for part in parts]
    positions = max(part.shape[1] for part in shaped)
    is_map = any(part.ndim > 3 and name == "categorical" for part, name in zip(parts, names, strict=True))
    if is_map or any(part.shape[1] not in (1, positions) or len(part) != len(parts[0]) for part in shaped):
        raise LayerkeepError(
            f"Outputs of the shapes {', '.join(str(tuple(part.shape)) for part in parts)} do not fit. Pass "
            "forward= that returns each as [samples, values] or [samples, positions, values], with the "
            "same positions in all."
        )
    return [part.expand(-1, positions, -1) for part in shaped]


def are_unit_vectors(outputs: Tensor) -> bool:
    """As embeddings are, and logits never."""
    if outputs.ndim != 2 or outputs.shape[1] < _FEWEST_IN_AN_EMBEDDING or not (outputs < 0).any():
        return False
    slack = max(1e-4, torch.finfo(outputs.dtype).eps)
    return bool(((outputs.detach().float().square().sum(1).sqrt() - 1).abs() < slack).all())
