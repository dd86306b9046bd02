"""The distributions that a model's outputs stand for.

Each works on scored rows: a matrix with one row for each sample or scored token.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from layerkeep.system.errors import LayerkeepError, unknown_choice

_SHORTEST_VECTOR = 1e-6

Uniforms = Callable[[int], Tensor]
"""Gives that many seeded numbers in (0, 1) for each row."""


class Family(Protocol):
    def loss(self, rows: Tensor, targets: Tensor) -> Tensor:
        """The negative log-likelihood of each row."""

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        """KL(before ‖ after) of each row."""

    def sampled_gradient(self, rows: Tensor, uniforms: Uniforms) -> Tensor:
        """The loss's gradient at a label drawn from the model's own prediction."""

    def random_gradient(self, rows: Tensor, uniforms: Uniforms) -> Tensor:
        """The loss's gradient at a label that has nothing to do with the prediction."""

    def fisher_root(self, rows: Tensor, vectors: Tensor) -> Tensor:
        """R v for each row, where R Rᵀ is the Fisher matrix of that row's distribution."""

    def uncertainty(self, rows: Tensor) -> Tensor:
        """The size of that Fisher matrix, as a share of its size at an even chance of two outcomes."""


class Categorical:
    def loss(self, rows: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(rows, targets, reduction="none")

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        log_before = before.log_softmax(-1)
        terms = log_before.exp() * (log_before - after.log_softmax(-1))
        # Classes masked with -inf have no probability and add nothing.
        return terms.masked_fill(log_before.isneginf(), 0).sum(-1)

    def sampled_gradient(self, rows: Tensor, uniforms: Uniforms) -> Tensor:
        probabilities = rows.softmax(-1)
        cumulative = probabilities.cumsum(-1)
        labels = (cumulative < uniforms(1) * cumulative[:, -1:]).sum(-1, keepdim=True)
        return probabilities.scatter_add(-1, labels, -torch.ones_like(rows[:, :1]))

    def random_gradient(self, rows: Tensor, uniforms: Uniforms) -> Tensor:
        flat = torch.zeros_like(rows).masked_fill(rows.isneginf(), -torch.inf)
        return self.sampled_gradient(flat, uniforms) + rows.softmax(-1) - flat.softmax(-1)

    def fisher_root(self, rows: Tensor, vectors: Tensor) -> Tensor:
        probabilities = rows.softmax(-1)
        weighted = probabilities.sqrt() * vectors
        return weighted - probabilities * weighted.sum(-1, keepdim=True)

    def uncertainty(self, rows: Tensor) -> Tensor:
        return 2 * (1 - rows.softmax(-1).square().sum(-1, keepdim=True))


class Bernoulli:
    def loss(self, rows: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(rows, targets, reduction="none").sum(-1)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return self.loss(after, before.sigmoid()) - self.loss(before, before.sigmoid())

    def sampled_gradient(self, rows: Tensor, uniforms: Uniforms) -> Tensor:
        probabilities = rows.sigmoid()
        return probabilities - (uniforms(rows.shape[1]) < probabilities).to(rows.dtype)

    def random_gradient(self, rows: Tensor, uniforms: Uniforms) -> Tensor:
        return rows.sigmoid() - uniforms(rows.shape[1]).round()

    def fisher_root(self, rows: Tensor, vectors: Tensor) -> Tensor:
        return (rows.sigmoid() * (-rows).sigmoid()).sqrt() * vectors

    def uncertainty(self, rows: Tensor) -> Tensor:
        return 4 * rows.sigmoid() * (-rows).sigmoid()


class Gaussian:
    """Unit variance."""

    def loss(self, rows: Tensor, targets: Tensor) -> Tensor:
        return 0.5 * (rows - targets).square().sum(-1)

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return self.loss(after, before)

    def sampled_gradient(self, rows: Tensor, uniforms: Uniforms) -> Tensor:
        edge = torch.finfo(rows.dtype).eps
        return torch.erfinv((2 * uniforms(rows.shape[1]) - 1).clamp(edge - 1, 1 - edge)) * 2**0.5

    def random_gradient(self, rows: Tensor, uniforms: Uniforms) -> Tensor:
        return self.sampled_gradient(rows, uniforms)

    def fisher_root(self, rows: Tensor, vectors: Tensor) -> Tensor:
        return vectors.expand_as(rows)

    def uncertainty(self, rows: Tensor) -> Tensor:
        return torch.ones_like(rows[:, :1])


class Cosine(Gaussian):
    """For embeddings: the Gaussian on vectors of unit length, so that the divergence is 1 - cosine."""

    def loss(self, rows: Tensor, targets: Tensor) -> Tensor:
        return super().loss(F.normalize(rows), F.normalize(targets))

    def sampled_gradient(self, rows: Tensor, uniforms: Uniforms) -> Tensor:
        return self.fisher_root(rows, super().sampled_gradient(rows, uniforms))

    def fisher_root(self, rows: Tensor, vectors: Tensor) -> Tensor:
        units = F.normalize(rows)
        across = vectors - units * (units * vectors).sum(-1, keepdim=True)
        return across / rows.square().sum(-1, keepdim=True).sqrt().clamp(min=_SHORTEST_VECTOR)


@dataclass(frozen=True)
class Joint:
    """Independent outputs that lie side by side in a row, each with a family of its own."""

    families: Sequence[Family]
    widths: Sequence[int]

    def loss(self, rows: Tensor, targets: Tensor) -> Tensor:
        raise LayerkeepError("Several outputs have no one loss. Pass loss=.")

    def divergence(self, before: Tensor, after: Tensor) -> Tensor:
        return torch.stack([each.divergence(before[:, at], after[:, at]) for each, at in self._parts]).sum(0)

    def sampled_gradient(self, rows: Tensor, uniforms: Uniforms) -> Tensor:
        parts = [each.sampled_gradient(rows[:, at], _own(uniforms, at)) for each, at in self._parts]
        return torch.cat(parts, 1)

    def random_gradient(self, rows: Tensor, uniforms: Uniforms) -> Tensor:
        parts = [each.random_gradient(rows[:, at], _own(uniforms, at)) for each, at in self._parts]
        return torch.cat(parts, 1)

    def fisher_root(self, rows: Tensor, vectors: Tensor) -> Tensor:
        return torch.cat([each.fisher_root(rows[:, at], vectors[:, at]) for each, at in self._parts], 1)

    def uncertainty(self, rows: Tensor) -> Tensor:
        return torch.cat(
            [each.uncertainty(rows[:, at]).expand_as(rows[:, at]) for each, at in self._parts], 1
        )

    @property
    def _parts(self) -> list[tuple[Family, slice]]:
        parts = zip(self.families, self.widths, accumulate(self.widths), strict=True)
        return [(family, slice(end - width, end)) for family, width, end in parts]


def _own(uniforms: Uniforms, columns: slice) -> Uniforms:
    return lambda count: uniforms(columns.start + count)[:, columns.start :]


FAMILIES: dict[str, Family] = {
    "categorical": Categorical(),
    "bernoulli": Bernoulli(),
    "gaussian": Gaussian(),
    "causal-lm": Categorical(),
    "masked-lm": Categorical(),
    "cosine": Cosine(),
}
AND = "+"
"""Joins the likelihoods of several outputs, as in "categorical+gaussian"."""


def check_likelihood(likelihood: object) -> None:
    names = likelihood.split(AND) if isinstance(likelihood, str) else [likelihood]
    choices = [name for name in FAMILIES if len(names) == 1 or not name.endswith("-lm")]
    for name in names:
        if name not in choices:
            raise unknown_choice("likelihood", name, choices)


def family_of(likelihood: str, widths: Sequence[int]) -> Family:
    """`widths` are those of the outputs, which matter if there are several."""
    names = likelihood.split(AND)
    return FAMILIES[likelihood] if len(names) == 1 else Joint([FAMILIES[name] for name in names], widths)


def fisher_columns(family: Family, rows: Tensor) -> Iterator[Tensor]:
    """The columns of R, whose outer products sum to each row's Fisher matrix exactly."""
    for column in range(rows.shape[1]):
        unit = torch.zeros_like(rows[:1])
        unit[0, column] = 1
        yield family.fisher_root(rows, unit)
