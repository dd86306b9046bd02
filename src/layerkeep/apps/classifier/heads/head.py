"""What turns a backbone's features into answers. `heads/` computes it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_LEAST_PROBABILITY = 1e-12


class Head(NamedTuple):
    """A score for each row: weight · x + bias + ‖axes · x + offsets‖². A row is usually a class."""

    weight: Tensor
    bias: Tensor
    axes: Tensor | None = None
    """[rows, axes, features]"""
    offsets: Tensor | None = None
    members: Tensor | None = None
    """Where samples have several labels, a row is a set of classes, and this [rows, classes] marks them."""
    centres: Tensor | None = None
    """The direction of each row's mean, in the features of the last layer."""
    thresholds: Tensor | None = None
    """The `familiarity` of known inputs, at evenly spaced quantiles from 0 to 1."""

    @property
    def is_linear(self) -> bool:
        return self.axes is None and self.members is None

    def scores(self, features: Tensor) -> Tensor:
        scores = functional.linear(features, self.weight, self.bias)
        if self.axes is None or self.offsets is None:
            return scores
        along = functional.linear(features, self.axes.flatten(0, 1), self.offsets.flatten())
        return scores + along.view(-1, *self.offsets.shape).square().sum(2)

    def logits(self, features: Tensor) -> Tensor:
        """For a softmax; or with `members` for a sigmoid, since each class is then a question of its own."""
        scores = self.scores(features)
        if self.members is None:
            return scores
        sets = scores.softmax(1)
        inside, outside = (sets @ marks + _LEAST_PROBABILITY for marks in (self.members, 1 - self.members))
        return inside.log() - outside.log()

    def probabilities(self, features: Tensor) -> Tensor:
        logits = self.logits(features).float()
        return logits.softmax(1) if self.members is None else logits.sigmoid()


def familiarity(features: Tensor, centres: Tensor) -> Tensor:
    """The cosine to the nearest class mean. It tells unknown inputs far better than a probability does."""
    own = features[:, -centres.shape[1] :]
    return (functional.normalize(own, dim=1) @ centres.T).amax(1)


def directions(means: Tensor, size: int) -> Tensor:
    """The `centres` for these means, whose last `size` features are those of the last layer."""
    return functional.normalize(means[:, -size:].to(torch.float32), dim=1)
