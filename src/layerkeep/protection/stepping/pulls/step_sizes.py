"""How far an optimizer moves a weight for each unit of a steady gradient.

A pull of this size after the step has the same fixed point as the penalty's gradient before it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from layerkeep.system.batched import read_back
from layerkeep.system.devices import is_host
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.sharding.shards import as_whole


class StepSize(NamedTuple):
    """rate / (√second_moment + epsilon), or just `rate` without a second moment."""

    rate: float
    momentum: float
    second_moment: Tensor | None = None
    epsilon: float = 0.0


def has_known_step_size(optimizer: Optimizer) -> bool:
    if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        state = next(filter(None, optimizer.state.values()), None)
        return state is None or {"step", "exp_avg_sq"} <= state.keys()
    return isinstance(optimizer, torch.optim.SGD)


class StepSizes:
    """A fused or capturable Adam counts its steps on the device. They are read once, then counted here."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._counts: dict[int, tuple[Tensor, int, float]] = {}
        """By the id of a counter: itself, torch's version of it, and its value."""
        self._coming: dict[int, float] | None = None

    def before_step(self) -> None:
        self._coming = {
            id(counter): self._counts[id(counter)][2] + (parameter.grad is not None)
            for parameter, counter in self._counters_on_devices()
            if self._is_known(counter)
        }

    def read(self, has_stepped: bool) -> dict[int, StepSize]:
        """By parameter id, for the parameters that the optimizer moves at present."""
        self._count(has_stepped)
        sizes = {}
        for group in self._optimizer.param_groups:
            rate = float(group["lr"])
            # A pull that is due needs the moments, also where a scheduler has since set the rate to 0.
            for parameter in group["params"] if rate or not has_stepped else ():
                state = self._optimizer.state.get(parameter, {})
                if parameter.requires_grad and (size := self._size(rate, group, state)):
                    sizes[id(parameter)] = size
        return sizes

    def _count(self, has_stepped: bool) -> None:
        counters = [counter for _, counter in self._counters_on_devices()]
        values = {id(each): self._counts[id(each)][2] for each in counters if self._is_known(each)}
        values |= (self._coming or {}) if has_stepped else {}
        unknown = [counter for counter in counters if id(counter) not in values]
        values |= zip(map(id, unknown), read_back(unknown), strict=True)
        self._counts = {id(each): (each, each._version, values[id(each)]) for each in counters}
        self._coming = None

    def _is_known(self, counter: Tensor) -> bool:
        return id(counter) in self._counts and self._counts[id(counter)][1] == counter._version

    def _counters_on_devices(self) -> list[tuple[Tensor, Tensor]]:
        return [
            (parameter, counter)
            for parameter, state in self._optimizer.state.items()
            if isinstance(counter := state.get("step"), Tensor) and not is_host(counter.device)
        ]

    def _size(self, rate: float, group: dict[str, Any], state: dict[str, Any]) -> StepSize | None:
        if "betas" not in group:
            momentum = float(group["momentum"])
            if momentum >= 1:
                raise LayerkeepError(
                    "SGD with a momentum of 1 or more never settles. Use a momentum below 1."
                )
            return StepSize(rate * (1 - group["dampening"]) / (1 - momentum) if momentum else rate, momentum)
        steps = state.get("step", 0)
        if isinstance(steps, Tensor):
            steps = self._counts[id(steps)][2] if id(steps) in self._counts else steps.numpy().item()
        if "exp_avg_sq" not in state or steps == 0:
            return None
        first, second = map(float, group["betas"])
        correction = (1 - second**steps) ** 0.5
        moment = as_whole(state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"])
        return StepSize(rate * correction, first, moment, group["eps"] * correction)
