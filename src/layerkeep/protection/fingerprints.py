"""A few elements of a weight, which show whether it has changed, also through `.data`."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from layerkeep.adapters.layers import is_readable
from layerkeep.system.sharding.shards import as_whole

STEPS_BETWEEN_READS = 64
"""On an accelerator, where reading a check's result makes the device wait."""

_ELEMENTS = 16
_IN_PLACE_OF_NAN = 6e4  # NaN would differ from itself
_GOLDEN_RATIO = 0.6180339887498949
# A cast to bfloat16 or float16 changes an element by less than one of these.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 2**-7, 1e-7


class Fingerprint(NamedTuple):
    shape: tuple[int, ...]
    elements: list[float]

    @classmethod
    def of(cls, weight: Tensor) -> "Fingerprint":
        return cls(tuple(weight.shape), few_elements(weight).tolist())

    def differs_from(self, weight: Tensor) -> bool:
        """By more than rounding. A weight that has since been resized or quantised cannot be compared."""
        if weight.shape != self.shape or not is_readable(weight):
            return False
        return not all(
            math.isclose(now, then, rel_tol=_RELATIVE_ROUNDING, abs_tol=_ABSOLUTE_ROUNDING)
            for now, then in zip(Fingerprint.of(weight).elements, self.elements, strict=True)
        )


def few_elements(weight: Tensor) -> Tensor:
    places = _places(weight.numel(), weight.device)
    return as_whole(weight.detach()).take(places).nan_to_num(_IN_PLACE_OF_NAN)


@lru_cache(maxsize=256)
def _places(size: int, device: torch.device) -> Tensor:
    places = [int(size * (number * _GOLDEN_RATIO % 1)) for number in range(_ELEMENTS)]
    return torch.tensor(places, device=device)
