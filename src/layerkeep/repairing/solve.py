"""The weights whose outputs stay closest to each model's own on that model's inputs.

For a linear layer with weights Wᵢ in model i, whose inputs there have the second moments Cᵢ, that is
(Σ λᵢ Wᵢ Cᵢ)(Σ λᵢ Cᵢ)⁻¹: RegMean, of Jin et al. (2023). A repair is this solve between a tuning and its base.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from layerkeep.adapters.variants import is_transposed
from layerkeep.system.errors import NotFiniteError

_SHRINKAGE = 0.03
"""A sample leaves directions unseen that other inputs use, so each moment's diagonal is raised by this."""
_JITTER = 1e-6
_PRIOR_COUNT = 0.1  # of each token
_ELEMENTS_AT_ONCE = 2**24


class Blend:
    """The solve for one site, ready for each of the layers that read it."""

    def __init__(self, moments: Sequence[Tensor], strengths: Sequence[float], has_bias: bool) -> None:
        if moments[0].ndim == 1:
            counts = [(count + _PRIOR_COUNT) / (count + _PRIOR_COUNT).sum() for count in moments]
            weighted = torch.stack(
                [strength * count for strength, count in zip(strengths, counts, strict=True)]
            )
            self._shares = weighted / weighted.sum(0)
            return
        width = len(moments[0]) - (not has_bias)
        self._moments, self._strengths = [moment[:width, :width] for moment in moments], strengths
        floor = _JITTER * sum(moment.diagonal().mean() for moment in self._moments) + _JITTER**2
        self._ridges = [_SHRINKAGE * moment.diagonal() + floor for moment in self._moments]
        total = torch.zeros_like(self._moments[0])
        for strength, moment, ridge in zip(strengths, self._moments, self._ridges, strict=True):
            total.add_(moment, alpha=strength).diagonal().add_(ridge, alpha=strength)
        self._root, failure = torch.linalg.cholesky_ex(total)
        if failure:
            raise NotFiniteError(
                "A layer's inputs are NaN or infinite. Check the data, and load a float16 model in bfloat16."
            )

    def table(self, tables: Sequence[Tensor]) -> Tensor:
        """Each token's row, from the models that use that token."""
        result = tables[-1].clone()
        for rows in _runs(result):
            result[rows] = sum(
                share[rows, None] * table[rows].to(share)
                for share, table in zip(self._shares, tables, strict=True)
            )
        return result

    def matrix(self, matrices: Sequence[Tensor]) -> Tensor:
        """For matrices of outputs × inputs."""
        last = matrices[-1]
        result = torch.empty_like(last)
        for rows in _runs(last):
            total = self._root.new_zeros(last[rows].shape)
            anchor = last[rows].to(total)
            # Only differences go through the solve, so what the models share stays exactly as it is.
            for matrix, strength, moment, ridge in zip(
                matrices[:-1], self._strengths, self._moments, self._ridges, strict=False
            ):
                change = matrix[rows].to(total) - anchor
                total.addmm_(change, moment, alpha=strength).addcmul_(change, ridge, value=strength)
            result[rows] = anchor + torch.cholesky_solve(total.T, self._root).T
        return result


def solve_site(
    model: nn.Module,
    paths: Sequence[str],
    moments: Sequence[Tensor],
    strengths: Sequence[float],
    weights: Sequence[Mapping[str, Tensor]],
) -> Iterator[tuple[str, Tensor]]:
    """The weights and biases of the layers at `paths`. `weights` holds each model's, by name."""
    name_of = {id(value): name for name, value in model.named_parameters()}
    blends: dict[bool, Blend] = {}
    for path in paths:
        layer: Any = model.get_submodule(path)
        name, bias = name_of[id(layer.weight)], name_of.get(id(getattr(layer, "bias", None)), "")
        has_bias = bias in weights[0]
        if has_bias not in blends:
            blends[has_bias] = Blend(moments, strengths, has_bias)
        if isinstance(layer, nn.Embedding):
            yield name, blends[has_bias].table([own[name] for own in weights])
            continue
        matrices = [own[name].T if is_transposed(layer) else own[name].flatten(1) for own in weights]
        if has_bias:
            matrices = [
                torch.cat([matrix, own[bias][:, None].to(matrix)], 1)
                for matrix, own in zip(matrices, weights, strict=True)
            ]
        solved = blends[has_bias].matrix(matrices)
        if has_bias:
            yield bias, solved[:, -1].contiguous()
            solved = solved[:, :-1]
        yield (
            name,
            (solved.T if is_transposed(layer) else solved.reshape(weights[0][name].shape)).contiguous(),
        )


def _runs(matrix: Tensor) -> Iterator[slice]:
    """Of rows, so that a vocabulary's matrix is never whole in float32."""
    step = max(1, _ELEMENTS_AT_ONCE // matrix.shape[1])
    return (slice(start, start + step) for start in range(0, len(matrix), step))
