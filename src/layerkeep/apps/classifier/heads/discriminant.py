"""Linear discriminant analysis, for classes whose own scatter is not known.

Those are the classes of a user's own classifier, and of a folder that began in format 1.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

SHRINKAGE = 2.0
SAMPLES_A_ROW_IS_WORTH = 50
_SCALES = torch.logspace(-3, 0, 61, dtype=torch.float64)


def shrunk_covariance(means: Tensor, scatter: Tensor, freedom: int) -> Tensor:
    """Shrunk towards a multiple of the identity, by less as the samples grow in number."""
    size = len(scatter)
    variance = scatter.trace() / (size * max(freedom, 1))
    # With one sample a class there is no scatter, and any scale gives nearest means.
    variance = variance.clamp(min=1e-4 * float(means.square().mean()) + 1e-12)
    prior = SHRINKAGE * size
    return (scatter + prior * variance * torch.eye(size, dtype=torch.float64)) / (freedom + prior)


def discriminant(means: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias that give each class's Gaussian log-density, up to a term that all share."""
    centre = means.mean(0)
    weight = torch.linalg.solve(covariance, (means - centre).T).T
    return weight, -(weight * (means + centre)).sum(1) / 2


@dataclass(frozen=True)
class InheritedHead:
    """The centred rows of a user's own classifier, which stand for classes whose data is gone. In float64.

    A discriminant's row is Σ⁻¹μ, so a trained row implies a class mean. With those means and an offset, the
    discriminant ranks the inherited classes exactly as the trained head did, and new classes can compete
    with them. Later samples of an inherited class then move its mean.
    """

    weight: Tensor
    bias: Tensor
    centre: Tensor
    """The mean feature of the calibration data."""
    margin: Tensor
    """How far a sample lies from that centre along its class's row, on average."""
    places: Tensor
    """Where the rows' classes stand among all classes."""

    def blended(self, counts: Tensor, means: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of every class, and the offset of its score."""
        shifts = self.weight @ covariance
        scale = self.margin / (shifts * self.weight).sum(1).mean()
        implied = self.centre + scale * shifts
        own = scale * self.bias - discriminant(implied, covariance)[1]
        trust = SAMPLES_A_ROW_IS_WORTH / (SAMPLES_A_ROW_IS_WORTH + counts[self.places])
        means, offsets = means.clone(), torch.zeros_like(counts)
        means[self.places] = means[self.places].lerp(implied, trust[:, None])
        offsets[self.places] = trust * (own - own.mean())
        return means, offsets

    def moved(self, places: Tensor, covariance: Tensor) -> Self | None:
        """With the rows at other `places`, and without those at −1. The others imply the same means."""
        kept, spreads = places >= 0, (self.weight @ covariance * self.weight).sum(1)
        if not kept.any():
            return None
        margin = self.margin * spreads[kept].mean() / spreads.mean()
        return replace(
            self, weight=self.weight[kept], bias=self.bias[kept], margin=margin, places=places[kept]
        )


@dataclass(frozen=True)
class Pooled:
    """What is known of the classes together, and not of each."""

    scatter: Tensor
    freedom: int
    inherited: InheritedHead | None = None
    scale: float = 0.25
    """The factor on the discriminant's logits, which by themselves are overconfident."""
    scale_samples: int = 0
    """How many held-out samples the scale rests on."""

    def validated(self, logits: Tensor, labels: Tensor) -> Self:
        """With the say of held-out samples in the scale. Their `logits` are at the present one."""
        samples = self.scale_samples + len(labels)
        change = (fitted_scale(logits / self.scale, labels) / self.scale) ** (len(labels) / samples)
        return replace(self, scale=self.scale * change, scale_samples=samples)


def inherit(weight: Tensor, bias: Tensor, features: Tensor, labels: Tensor) -> Pooled:
    """From calibration samples, which need not cover every class."""
    weight, bias, features = weight.double(), bias.double(), features.double()
    weight = weight - weight.mean(0)
    rows, centred = weight[labels], features - features.mean(0)
    # Where the samples favour some classes, their mean lies off the centre along those classes' rows.
    spread = rows - rows.mean(0)
    slope = (spread * centred).sum() / spread.square().sum()
    residuals = centred - slope * spread
    centre, margin = features.mean(0) - slope * rows.mean(0), slope * weight.square().sum(1).mean()
    head = InheritedHead(weight, bias, centre, margin, torch.arange(len(weight)))
    return Pooled(residuals.T @ residuals, len(labels) - 1, head)


def fitted_scale(logits: Tensor, labels: Tensor) -> float:
    """The factor up to 1 with the least loss. As in Platt's method, few samples never justify certainty."""
    smoothing = 1 / (len(labels) + 2)
    low, high = 0, len(_SCALES) - 1
    while low < high:  # the loss is convex in the scale
        middle = (low + high) // 2
        here, above = (
            functional.cross_entropy(scale * logits, labels, label_smoothing=smoothing)
            for scale in _SCALES[middle : middle + 2]
        )
        low, high = (middle + 1, high) if above < here else (low, middle)
    return float(_SCALES[low])
