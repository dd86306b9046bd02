"""A class as its count, its mean feature and its scatter. These add and subtract exactly."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_NEGLIGIBLE = 1e-10


@dataclass(frozen=True)
class Moments:
    """The scatter Σ (x − mean)(x − mean)ᵀ is `axes.T @ axes`. All in float64.

    Examples:
        >>> rows = torch.randn(9, 4)
        >>> joined = Moments.of(rows[:3]) + Moments.of(rows[3:])
        >>> torch.allclose(joined.axes.T @ joined.axes, 8 * rows.double().T.cov())
        True
    """

    count: int
    mean: Tensor
    axes: Tensor
    """The principal axes as rows, longest first. There are at most as many as samples, or as features."""
    freedom: int
    """The scatter's degrees of freedom: count − 1, or less where some samples left only their mean."""

    @classmethod
    def of(cls, features: Tensor) -> Self:
        mean, freedom = features.double().mean(0), len(features) - 1
        return cls(len(features), mean, _principal_axes(features - mean, freedom), freedom)

    @classmethod
    def point(cls, count: int, mean: Tensor) -> Self:
        """Of samples whose scatter is not known."""
        return cls(count, mean.double(), torch.zeros(0, len(mean), dtype=torch.float64), 0)

    @property
    def is_whole(self) -> bool:
        return self.freedom == self.count - 1

    def __add__(self, other: "Moments") -> "Moments":
        """Chan et al.'s pairwise update."""
        if not self.count or not other.count:
            return self if self.count else other
        count, gap = self.count + other.count, other.mean - self.mean
        between = gap[None] * (self.count * other.count / count) ** 0.5
        freedom = self.freedom + other.freedom + 1
        axes = _principal_axes(torch.cat([self.axes, other.axes, between]), freedom)
        return Moments(count, self.mean + gap * (other.count / count), axes, freedom)

    def without(self, features: Tensor) -> "Moments":
        """As if these of its samples had never been added."""
        if len(features) == self.count:
            return Moments.point(0, torch.zeros_like(self.mean))
        mean, removed = self.leaving(features)
        gone, count = len(features), self.count - len(features)
        lengths = self.axes.norm(dim=1)
        directions = self.axes / lengths[:, None]
        within = removed @ directions.T
        freedom = self.freedom - gone
        values, vectors = _leading(torch.diag(lengths.square()) - within.T @ within, freedom)
        return Moments(count, mean, _signed(values.sqrt()[:, None] * vectors @ directions), freedom)

    def leaving(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of the other samples, and the rows R whose RᵀR the scatter loses with these."""
        own, gone = features.double().mean(0), len(features)
        mean = self.mean + (self.mean - own) * (gone / (self.count - gone))
        between = (own - mean)[None] * (gone * (1 - gone / self.count)) ** 0.5
        return mean, torch.cat([features - own, between])

    def stand_ins(self, count: int) -> Tensor:
        """Up to `count` rows that could have been among the samples, as far as the moments can tell.

        Any rotation of the samples about their mean has the same moments, and for a Gaussian class each
        is as likely as the samples themselves. These are rows of one such rotation, always the same one.
        """
        count, rank = min(count, self.freedom), len(self.axes)
        generator = torch.Generator().manual_seed(self.count)
        rotation = torch.linalg.qr(torch.randn(self.freedom, count, generator=generator).double()).Q
        centring = torch.linalg.cholesky(torch.eye(count).double() - 1 / (self.freedom + 1))
        rows: Tensor = self.mean + centring @ rotation[:rank].T @ self.axes
        return rows


def _principal_axes(rows: Tensor, most: int) -> Tensor:
    """Orthogonal rows with the same `rows.T @ rows`."""
    if len(rows) <= rows.shape[1]:
        return _signed(_leading(rows @ rows.T, most)[1] @ rows)
    values, vectors = _leading(rows.T @ rows, most)
    return _signed(values.sqrt()[:, None] * vectors)


def _leading(matrix: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The eigenvalues that are more than rounding, largest first, and their vectors as rows."""
    values, vectors = torch.linalg.eigh(matrix)
    values, vectors = values.flip(0)[:most], vectors.T.flip(0)[:most]
    kept = values > _NEGLIGIBLE * values[:1].clamp(min=0)
    return values[kept], vectors[kept]


def _signed(axes: Tensor) -> Tensor:
    """An eigenvector's sign is arbitrary, and the stand-ins must not depend on how the samples arrived."""
    reference = torch.arange(1, axes.shape[1] + 1, dtype=torch.float64).sin()
    return torch.where((axes @ reference < 0)[:, None], -axes, axes)
