"""Importances that are learned from the optimizer's steps: SI and RWalk."""

from collections.abc import Mapping

import torch
from torch import Tensor

from layerkeep.errors import LayerkeepError
from layerkeep.protection.progress import Progress
from layerkeep.protection.terms import corner

SI_DAMPING = 0.1
RWALK_NEWEST_SHARE = 0.1
RWALK_DAMPING = 1e-8


class PathStep:
    """One step: made when the task's gradients are ready, and finished when the weights have moved."""

    def __init__(self, parameters: Mapping[str, Tensor], gradient_scale: Tensor | float) -> None:
        self._before = {
            name: (parameter, parameter.detach().clone(), parameter.grad.to_dense() / gradient_scale)
            for name, parameter in parameters.items()
            if parameter.grad is not None
        }

    def finish(self, importance: str, progress: Progress) -> None:
        for name, (parameter, before, gradient) in self._before.items():
            move = parameter - before
            path = _running(progress, "path", name, torch.zeros_like(before))
            if importance == "si":
                _running(progress, "start", name, before)
                path.addcmul_(gradient, move, value=-1)
            else:
                squares = gradient.square()
                fisher = _running(progress, "fisher", name, squares).lerp_(squares, RWALK_NEWEST_SHARE)
                path.addcdiv_(gradient * move, 0.5 * fisher * move.square() + RWALK_DAMPING, value=-1)


def synaptic_intelligence(progress: Progress, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The loss that each weight removed, over the square of the distance it went (Zenke et al. 2017)."""
    importances = {}
    for name, path in _finished(progress, "path", parameters).items():
        start = progress.of_kind("start")[name].to(path)
        distance = _grown(corner(parameters[name].detach(), start.shape) - start, torch.zeros_like(path))
        importances[name] = path.clamp(min=0) / (distance.square() + SI_DAMPING)
    return importances


def riemannian_walk(
    progress: Progress, parameters: Mapping[str, Tensor], earlier: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The importances, and the path scores averaged over the tasks (Chaudhry et al. 2018)."""
    paths = {name: path.clamp(min=0) for name, path in _finished(progress, "path", parameters).items()}
    scores = _normalised(paths)
    for name in scores.keys() & earlier.keys():
        scores[name] = (scores[name] + _grown(earlier[name], scores[name].clone())) / 2
    fishers = _normalised(_finished(progress, "fisher", parameters))
    return {name: fishers[name] + score for name, score in scores.items()}, {**earlier, **scores}


def _finished(progress: Progress, kind: str, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    running = {name: tensor for name, tensor in progress.of_kind(kind).items() if name in parameters}
    if not running:
        raise LayerkeepError(
            "SI and RWalk learn from the optimizer's steps, and none was seen for this task. "
            "Call keeper.attach(optimizer) before training, on the first task too."
        )
    if not all(tensor.isfinite().all() for tensor in running.values()):
        raise LayerkeepError("Training met a NaN or infinite gradient. Go back to the last checkpoint.")
    return {name: _grown(tensor, torch.zeros_like(parameters[name])) for name, tensor in running.items()}


def _running(progress: Progress, kind: str, name: str, first: Tensor) -> Tensor:
    tensors = progress.of_kind(kind)
    if name not in tensors:
        tensors[name] = first
    elif (tensors[name].shape, tensors[name].device) != (first.shape, first.device):
        tensors[name] = _grown(tensors[name], first.clone())
    return tensors[name]


def _grown(old: Tensor, filler: Tensor) -> Tensor:
    corner(filler, old.shape).copy_(old)
    return filler


def _normalised(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    largest = max(tensor.max().item() for tensor in tensors.values())
    return {name: tensor / (largest or 1.0) for name, tensor in tensors.items()}
