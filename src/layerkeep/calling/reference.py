"""A model's predictions, kept so that a later model's drift from them can be measured."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from layerkeep.calling import noise
from layerkeep.calling.likelihoods import Categorical, Family, Uniforms
from layerkeep.system.devices import sent_to

_MOST_CLASSES_KEPT_WHOLE = 256
_LIKELIEST = 32
_DRAWN = 32
_LEAST_LOG_PROBABILITY = -80.0
_LEAST_REST = 1e-6


class Reference(NamedTuple):
    """The outputs for some scored rows.

    Of a large vocabulary, a row keeps the log-probabilities of the likeliest tokens, which also give the
    remaining mass, and of a few tokens drawn from that remainder, which stand in for its shape.
    """

    outputs: Tensor
    classes: Tensor | None = None
    """Which classes `outputs` are for, unless they are whole."""

    @classmethod
    def of(cls, family: Family, rows: Tensor, uniforms: Uniforms) -> "Reference":
        if not isinstance(family, Categorical) or rows.shape[1] <= _MOST_CLASSES_KEPT_WHOLE:
            return cls(rows.cpu())
        likeliest = rows.topk(_LIKELIEST).indices
        cumulative = rows.softmax(-1).scatter_(1, likeliest, 0).cumsum_(-1)
        levels = (torch.arange(_DRAWN, device=rows.device) + uniforms(1)) / _DRAWN
        drawn = torch.searchsorted(cumulative, levels * cumulative[:, -1:]).clamp_(max=rows.shape[1] - 1)
        classes = torch.cat([likeliest, drawn], 1)
        return cls(_log_probabilities(rows, classes).cpu(), classes.int().cpu())

    @classmethod
    def joined(cls, parts: Sequence["Reference"]) -> "Reference":
        classes = [part.classes for part in parts if part.classes is not None]
        return cls(torch.cat([part.outputs for part in parts]), torch.cat(classes) if classes else None)

    @property
    def width(self) -> int:
        """The fewest outputs that a later model's rows need."""
        return self.outputs.shape[1] if self.classes is None else int(self.classes.cpu().numpy().max()) + 1

    def with_certain(self, place: int, target: int) -> "Reference":
        """With one more row at `place`, which is sure of the class `target`."""
        outputs = self.outputs.new_full((1, self.outputs.shape[1]), _LEAST_LOG_PROBABILITY)
        outputs[0, target if self.classes is None else 0] = 0
        classes = None if self.classes is None else self.classes.new_full(outputs.shape, target)
        before, after = self.split([place, len(self.outputs) - place])
        return Reference.joined([before, Reference(outputs, classes), after])

    def split(self, counts: Sequence[int]) -> list["Reference"]:
        outputs = self.outputs.split(list(counts))
        classes = [None] * len(counts) if self.classes is None else self.classes.split(list(counts))
        return [Reference(*pair) for pair in zip(outputs, classes, strict=True)]

    def divergence(self, family: Family, rows: Tensor, as_loss: bool = False) -> Tensor:
        """KL(reference ‖ rows) for each row. Where the reference is not whole, this is unbiased.

        `as_loss` gives up a little of that for an estimate that is least, and flat, at the reference.
        """
        before = sent_to(self.outputs, rows.device).to(rows.dtype)
        if self.classes is None:
            if isinstance(family, Categorical):  # classes added since had no probability
                before = F.pad(before, (0, rows.shape[1] - before.shape[1]), value=-torch.inf)
            return family.divergence(before, rows[:, : before.shape[1]])
        after = _log_probabilities(rows, sent_to(self.classes, rows.device).long())
        gaps, likeliest = before - after, before[:, :_LIKELIEST].exp()
        rest, gap_in_rest = _rest(before), gaps[:, _LIKELIEST:].mean(-1)
        if as_loss:
            # The draws give only the shape of the remainder. Its mass is known.
            mean_ratio = (-gaps[:, _LIKELIEST:]).logsumexp(-1) - math.log(_DRAWN)
            gap_in_rest = gap_in_rest + mean_ratio + (rest / _rest(after)).log()
        return (likeliest * gaps[:, :_LIKELIEST]).sum(-1) + rest * gap_in_rest


def keyed_uniforms(
    rows: Tensor, owners: NDArray[np.int64], seed: int, indices: NDArray[np.int64]
) -> Uniforms:
    """Numbers keyed by sample and by place among its scored rows, so padding changes nothing."""
    places = np.arange(len(owners)) - np.searchsorted(owners, owners)

    def draw(width: int) -> Tensor:
        numbers = noise.uniform(seed, indices[owners, None], places[:, None], np.arange(width))
        return torch.from_numpy(numbers).to(rows.dtype).to(rows.device)

    return draw


def _log_probabilities(rows: Tensor, classes: Tensor) -> Tensor:
    return rows.log_softmax(-1).gather(1, classes).clamp(min=_LEAST_LOG_PROBABILITY)


def _rest(log_probabilities: Tensor) -> Tensor:
    return (1 - log_probabilities[:, :_LIKELIEST].exp().sum(-1)).clamp(min=_LEAST_REST)
