"""A Gaussian for each class, whose covariance is the shared one plus the class's own main axes.

This is regularised discriminant analysis (Friedman, 1989), with Σ_c = Σ + S_c / κ for the scatter S_c.
The constants were chosen on validation data.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from layerkeep.apps.classifier.heads.head import Head
from layerkeep.apps.classifier.heads.moments import Moments

_AXES_A_CLASS = 32
_AXES_IN_ALL = 16_384
_POOLING = 300


class Gaussians:
    """Classes in the coordinates that whiten their shared covariance Σ.

    Σ is shrunk towards a multiple of the identity, which counts as `shrinkage` samples for each feature.
    `blocks` are the sizes of the features' parts, each of which has its own scale.
    """

    def __init__(
        self, means: Tensor, scatter: Tensor, freedom: int, blocks: Sequence[int], shrinkage: float
    ) -> None:
        means, scatter, prior = means.float(), scatter.float(), shrinkage * len(scatter)
        parts = zip((scatter.diag() / max(freedom, 1)).split(blocks), means.split(blocks, 1), strict=True)
        # With one sample a class there is no scatter, and any variance gives nearest means.
        levels = [own.mean().clamp(min=1e-4 * mean.var(0).mean() + 1e-12) for own, mean in parts]
        variances = torch.stack(levels).repeat_interleave(torch.tensor(blocks))
        self._root = torch.linalg.cholesky((scatter + torch.diag(prior * variances)) / (freedom + prior))
        self._centre = means.mean(0)
        self._means = self._whitened(means - self._centre)

    def linear(self, scale: float = 1.0) -> Head:
        """Each class's log-density under Σ alone, up to a term that all share, times `scale`."""
        weight = scale * self._on_features(self._means)
        return Head(weight, -scale * self._means.square().sum(1) / 2 - weight @ self._centre)

    def quadratic(self, classes: Sequence[Moments], scale: float = 1.0) -> Head:
        """The same under each class's own Σ_c, which Woodbury's identity inverts axis by axis."""
        linear, rank = self.linear(scale), max(1, min(_AXES_A_CLASS, _AXES_IN_ALL // len(classes)))
        # Whitening reorders the axes, so more are looked at than are kept.
        axes = pad_sequence([each.axes[: 2 * rank].float() for each in classes], batch_first=True)
        if not axes.numel():
            return linear
        axes = self._whitened(axes.flatten(0, 1)).view(axes.shape)
        energies, mixtures = torch.linalg.eigh(axes @ axes.mT)
        energies, axes = energies[:, -rank:].clamp(min=0), mixtures[:, :, -rank:].mT @ axes
        # A class adds at most its own covariance, however many samples it has.
        pooling = torch.tensor([[max(_POOLING, each.count)] for each in classes])
        axes = axes * (scale / 2 / (energies + pooling)).sqrt()[..., None]
        offsets = -(axes * self._means[:, None]).sum(2)
        axes = self._on_features(axes.flatten(0, 1)).view(axes.shape)
        bias = linear.bias - scale * (energies / pooling).log1p().sum(1) / 2
        return Head(linear.weight, bias, axes, offsets - axes @ self._centre)

    def _whitened(self, rows: Tensor) -> Tensor:
        solved: Tensor = torch.linalg.solve_triangular(self._root.T, rows, upper=True, left=False)
        return solved.contiguous()

    def _on_features(self, rows: Tensor) -> Tensor:
        solved: Tensor = torch.linalg.solve_triangular(self._root, rows, upper=False, left=False)
        return solved.contiguous()
