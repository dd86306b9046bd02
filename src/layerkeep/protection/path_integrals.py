"""Sums over the optimizer's steps, for the importances that are learned along the path of training."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from layerkeep.calling.prediction import working_dtype
from layerkeep.protection.terms import grown, snapshot
from layerkeep.protection.training_state import PathState, Tensors
from layerkeep.system.batched import groups
from layerkeep.system.errors import LayerkeepError, NotFiniteError


@dataclass
class ParameterSteps:
    """Some parameters' part in a step, for `torch._foreach_` operations.

    `before` and `gradients` are copies, free to be overwritten.
    """

    names: list[str]
    before: list[Tensor]
    after: list[Tensor]
    gradients: list[Tensor]
    sums: PathState

    def way_back(self) -> list[Tensor]:
        """Minus the move. It takes the place of `before`, since fresh memory costs more than arithmetic."""
        torch._foreach_sub_(self.before, self.after)
        return self.before

    def running(
        self, tensors: Tensors, likes: Sequence[Tensor], first: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        """Running values, each of which starts as `first(like)` and grows with its parameter."""
        for name, like in zip(self.names, likes, strict=True):
            if name not in tensors:
                tensors[name] = first(like)
            elif (tensors[name].shape, tensors[name].device) != (like.shape, like.device):
                tensors[name] = grown(tensors[name], first(like))
        return [tensors[name] for name in self.names]


StepRecorder = Callable[[ParameterSteps], None]


class PathRecorder:
    """Keeps the weights and gradients from before a step, in buffers that it reuses."""

    def __init__(self) -> None:
        self._copies: dict[str, tuple[Tensor, Tensor]] = {}
        self._stepping: list[ParameterSteps] = []

    @torch.no_grad()
    def begin(
        self,
        parameters: Mapping[str, Tensor],
        scale: Tensor | float,
        ascending: set[int],
        sums: PathState,
    ) -> None:
        """The gradients are ready, times `scale`. For the `ascending` ids, they are minus the loss's."""
        found = {name: value.grad for name, value in parameters.items() if value.grad is not None}
        self._stepping = []
        for names in groups(found, lambda name: id(parameters[name]) in ascending, parameters.__getitem__):
            for name in names:
                if name not in self._copies or not _is_alike(self._copies[name][0], parameters[name]):
                    self._copies[name] = snapshot(parameters[name]), snapshot(parameters[name])
            before, gradients = map(list, zip(*(self._copies[name] for name in names), strict=True))
            torch._foreach_copy_(before, weights := [parameters[name] for name in names])
            torch._foreach_copy_(gradients, [found[name].to_dense() for name in names])
            if isinstance(scale, Tensor):
                torch._foreach_div_(gradients, scale.to(gradients[0].device).reshape(()))
            if id(weights[0]) in ascending:
                torch._foreach_neg_(gradients)
            self._stepping.append(ParameterSteps(names, before, weights, gradients, sums))

    @torch.no_grad()
    def finish(self, record: StepRecorder) -> None:
        """The weights have moved."""
        for steps in self._stepping:
            record(steps)
        self._stepping = []


def finished_sums(sums: Tensors, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The task's running values of one kind, in their parameters' present shapes."""
    running = {name: tensor for name, tensor in sums.items() if name in parameters}
    if not running:
        raise LayerkeepError(
            "SI and RWalk learn from the optimizer's steps, and none was seen for this task. "
            "Call keeper.attach(optimizer) before training, on the first task too."
        )
    if not all(tensor.isfinite().all() for tensor in running.values()):
        raise NotFiniteError("Training met a NaN or infinite gradient. Go back to the last checkpoint.")
    return {
        name: grown(tensor, torch.zeros_like(parameters[name], dtype=working_dtype(parameters[name].dtype)))
        for name, tensor in running.items()
    }


def _is_alike(one: Tensor, other: Tensor) -> bool:
    return (one.shape, one.dtype, one.device) == (other.shape, working_dtype(other.dtype), other.device)
