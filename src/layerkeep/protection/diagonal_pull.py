"""The implicit update for a diagonal importance, which runs after every step and so has to be cheap."""

import torch
from torch import Tensor

from layerkeep.curvature.uses import slices
from layerkeep.protection.proximal import LARGEST_PULL
from layerkeep.protection.step_sizes import StepSize
from layerkeep.protection.terms import Term, corner


def pull_diagonal_(weights: Tensor, term: Term, strength: float, size: StepSize) -> None:
    """Move each weight the share λP / (W + λP) of its way to the centre."""
    pull = min(strength * size.rate, LARGEST_PULL)
    if pull < 1 / LARGEST_PULL:
        return
    tensors = [weights, term.centre, term.values]
    if size.second_moment is not None:
        tensors.append(corner(size.second_moment, weights.shape))
    tensors = [torch.atleast_1d(tensor) for tensor in tensors]
    # In slices, the intermediate results never leave the cache.
    for run in slices(len(tensors[0]), 4 * tensors[0].shape[1:].numel(), weights.device):
        part, centre, values, *moment = (tensor[run] for tensor in tensors)
        total = moment[0].sqrt().add_(size.epsilon).div_(pull).add_(values) if moment else values + 1 / pull
        part.lerp_(centre, torch.div(values, total, out=total))
