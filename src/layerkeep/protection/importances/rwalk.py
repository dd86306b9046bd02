"""Riemannian Walk (Chaudhry et al. 2018): a running Fisher, plus path scores averaged over the tasks."""

from collections.abc import Mapping

import torch
from torch import Tensor

from layerkeep.protection.importances.registry import FinishedTask, importance
from layerkeep.protection.path_integrals import ParameterSteps, finished_sums
from layerkeep.protection.terms import Term, grown

_NEWEST_SHARE = 0.1
_DAMPING = 1e-8


def _record(steps: ParameterSteps) -> None:
    squares, back = torch._foreach_mul(steps.gradients, steps.gradients), steps.way_back()
    fishers = steps.running(steps.sums.fisher, squares, torch.clone)
    torch._foreach_lerp_(fishers, squares, _NEWEST_SHARE)
    distances = torch._foreach_mul(back, back)
    torch._foreach_mul_(distances, fishers)
    torch._foreach_mul_(distances, 0.5)
    torch._foreach_add_(distances, _DAMPING)
    torch._foreach_mul_(steps.gradients, back)
    torch._foreach_addcdiv_(
        steps.running(steps.sums.path, back, torch.zeros_like), steps.gradients, distances
    )


@importance(
    "rwalk",
    default_strength=1.0,
    needs_data=False,
    record_step=_record,
    adds_up=False,
    allows_own_anchors=False,
)
def riemannian_walk(finished: FinishedTask) -> list[Term]:
    paths = finished_sums(finished.paths.path, finished.parameters)
    scores = _normalised({name: path.clamp(min=0) for name, path in paths.items()})
    earlier = finished.earlier.path_scores
    for name in scores.keys() & earlier.keys():
        scores[name] = (scores[name] + grown(earlier[name], scores[name].clone())) / 2
    finished.path_scores = scores
    fishers = _normalised(finished_sums(finished.paths.fisher, finished.parameters))
    return finished.diagonal_terms({name: fishers[name] + score for name, score in scores.items()})


def _normalised(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    largest = max(tensor.max().item() for tensor in tensors.values())
    return {name: tensor / (largest or 1.0) for name, tensor in tensors.items()}
