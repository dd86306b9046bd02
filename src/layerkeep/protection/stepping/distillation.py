"""The KL term: before each step, the gradient of the drift on a few probes joins the task's gradient.

It is added at the step, so gradient accumulation, clipping and loss scaling do not change it.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerkeep.calling import noise
from layerkeep.calling.gradient_sums import GradientSums
from layerkeep.calling.measuring import measuring
from layerkeep.calling.objective import Objective
from layerkeep.calling.probes import Probe, Probes
from layerkeep.protection.stepping.checkpointing import as_checkpointed_in_training
from layerkeep.protection.stepping.gradients import gradient_norm
from layerkeep.protection.strength.rule import StrengthRule
from layerkeep.system.batched import groups
from layerkeep.system.distributed import Ranks
from layerkeep.system.sharding.gathering import gathering
from layerkeep.system.sharding.shards import local_part, total_norm

_PROBE_SHARE = 1 / 6  # of the inputs that went into the step
_PROBES_WITHOUT_A_COUNT = 2


class _InputCounter:
    """A hook on the model's first layer. It is no closure, so that the model can be copied and pickled."""

    def __init__(self) -> None:
        self.elements = 0
        self.autocast: torch.dtype | None = None

    def __call__(self, _module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if inputs and isinstance(inputs[0], Tensor):
            device = inputs[0].device.type
            self.elements += inputs[0].numel()
            self.autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


class Distillation:
    """Takes as many probes as keep its cost a fixed share of the step's."""

    def __init__(self, tasks: list[tuple[Objective, Probes]], ranks: Ranks) -> None:
        self._tasks, self._ranks = tasks, ranks
        self._places = [
            (task, place) for task, (_, probes) in enumerate(tasks) for place in range(len(probes))
        ]
        self._model, self._counter = tasks[0][0].model, _InputCounter()
        members = [probe for _, probes in tasks for probe in probes.whole().members]
        first, elements = _first_layer(tasks[0][0], members[0])
        self._hook = first.register_forward_pre_hook(self._counter)
        self._elements_a_probe = (
            elements * float(np.mean([probe.elements for probe in members])) / members[0].elements
        )
        self._count: int | None = None

    def remove(self) -> None:
        self._hook.remove()

    def gradients(
        self,
        parameters: Mapping[str, Tensor],
        weights: Mapping[str, float],
        rule: StrengthRule,
        used: int,
        fewest: int,
        scale: Tensor | float,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter, with its weighted gradient on the probes after `used`, times `scale`."""
        if self._count is None:
            elements = self._ranks.total(self._counter.elements)
            wanted = (
                round(_PROBE_SHARE * elements / self._elements_a_probe)
                if elements
                else _PROBES_WITHOUT_A_COUNT
            )
            self._count = min(max(rule.fewest_probes, fewest, wanted), len(self._places))
        trained = {name: value for name, value in parameters.items() if value.requires_grad and weights[name]}
        if not trained:
            return
        chosen = self._chosen(used, self._count)
        gradients, units = self._summed_gradients(list(trained.values()), chosen, rule)
        slices = list(map(local_part, gradients))
        torch._foreach_mul_(slices, [weights[name] / units for name in trained])

        factor = rule.kl_factor(gradient_norm(trained.values()) / scale, total_norm(gradients))
        # An overflow in half precision makes the factor 0, and the step goes on without the term.
        factor = factor.nan_to_num(0) * scale
        for group in groups(slices, lambda _: None, lambda part: part):
            torch._foreach_mul_([part.nan_to_num_(0, 0, 0) for part in group], factor.to(group[0].device))
        pairs = zip(trained.values(), gradients, strict=True)
        yield from ((value, gradient) for value, gradient in pairs if value.grad is not None)

    def finish_step(self) -> int:
        """How many probes the step has used."""
        count, self._count, self._counter.elements = self._count or 0, None, 0
        return count

    def _chosen(self, used: int, count: int) -> list[tuple[int, int]]:
        """Each pass over the probes has an order of its own, which only `used` decides."""
        size = len(self._places)
        orders = [np.argsort(noise.uniform(used // size + more, np.arange(size))) for more in (0, 1)]
        return [self._places[index] for index in np.concatenate(orders)[used % size :][:count]]

    def _summed_gradients(
        self, parameters: list[Tensor], chosen: list[tuple[int, int]], rule: StrengthRule
    ) -> tuple[list[Tensor], int]:
        """With what a mean would divide by. They are of the sum, since a mean may underflow."""
        own, units, ranks = [], 0, self._ranks
        for task in dict.fromkeys(task for task, _ in chosen):
            objective, probes = self._tasks[task]
            turns = [turn for turn, (of, _) in enumerate(chosen) if of == task]
            taken = probes.take([chosen[turn][1] for turn in turns])
            mine = [place for place, turn in enumerate(turns) if turn % ranks.size == ranks.rank]
            own.append((objective, taken.take(mine)))
            units += taken.units
        dtype = self._counter.autocast
        with measuring(self._model), gathering(self._model) as stand_in:
            sums = GradientSums(list(map(stand_in, parameters)), ranks)
            with (
                ranks.together(),
                as_checkpointed_in_training(self._model),
                torch.autocast(parameters[0].device.type, dtype, enabled=dtype is not None),
            ):
                for objective, probes in own:
                    for _, divergences in probes.divergences(objective, as_loss=True):
                        if divergences.requires_grad:
                            sums.add(rule.kl_loss(divergences))
            return sums.totals(), units


def _first_layer(objective: Objective, probe: Probe) -> tuple[nn.Module, int]:
    """The innermost module that meets the inputs first, and how many elements of one probe it is given."""
    calls: list[tuple[nn.Module, int]] = []

    def note(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and isinstance(inputs[0], Tensor) and inputs[0].numel():
            calls.append((module, inputs[0].numel()))

    with ExitStack() as hooks, measuring(objective.model), gathering(objective.model), torch.no_grad():
        for module in objective.model.modules():
            if next(module.children(), None) is None and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(note))
        objective.predict(probe.batch)
    # TorchScript takes no hooks, so there the inputs go uncounted.
    is_scripted = isinstance(objective.model, torch.jit.ScriptModule)
    return calls[0] if calls else (nn.Identity() if is_scripted else objective.model, 1)
