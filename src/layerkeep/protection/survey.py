"""What a Keeper protects by, and how far each of its held-out probes has drifted."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
from torch import nn

from layerkeep.calling.measuring import measuring
from layerkeep.calling.objective import Objective
from layerkeep.calling.probes import Probe
from layerkeep.protection.keeper import Keeper
from layerkeep.system.sharding.gathering import gathering


class DriftedProbe(NamedTuple):
    probe: Probe
    objective: Objective
    number: int
    """Among its task's held-out probes, from 1."""
    drift: float
    worst_row: int
    is_made: bool
    """Whether it stands in for old data. Only then is an answer in it the model's own."""


@dataclass(frozen=True)
class Survey:
    drift: float
    """As `Keeper.forecast` gives it."""
    probes: list[DriftedProbe]
    """The most drifted first."""


class Means(NamedTuple):
    model: nn.Module
    likelihood: str | None
    trained_probes: int
    probes_used: int
    has_importance: bool
    is_measured: bool
    """Whether probes show the drift of every task."""


def means_of(keeper: Keeper) -> Means:
    memory = keeper._protector.memory
    return Means(
        keeper._protector.binding.model,
        ", ".join(dict.fromkeys(task.likelihood for task in memory.tasks if task.likelihood)) or None,
        sum(len(probes.training) for probes in memory.probes.values()) if keeper.distillation else 0,
        keeper._protector.training.probes_used,
        memory.has_quadratic,
        len(memory.probes) == len(memory.tasks),
    )


@contextmanager
def examining(keeper: Keeper) -> Iterator[None]:
    """The model runs as a plain one and is left as it was. If it is sharded, every rank must enter."""
    model = keeper._protector.binding.model
    with (
        keeper._protector.guarding("measuring the drift"),
        measuring(model),
        gathering(model),
        torch.no_grad(),
    ):
        yield


def survey(keeper: Keeper) -> Survey:
    """For a Keeper that `can_forecast`. If all tasks have probes, it costs as much as the forecast."""
    found: list[DriftedProbe] = []
    drifts = []
    with examining(keeper):
        for objective, probes in keeper._protector.probes().values():
            whole, total, is_made = probes.measuring.whole(), 0.0, probes.key is not None
            for places, divergences in whole.divergences(objective):
                total += divergences.sum().item()
                counts = [len(whole.members[place].reference.outputs) for place in places]
                found += [
                    DriftedProbe(
                        whole.members[at], objective, at + 1, own.mean().item(), int(own.argmax()), is_made
                    )
                    for at, own in zip(places, divergences.cpu().split(counts), strict=True)
                ]
            drifts.append(max(0.0, total / whole.units))
    drift = fmean(drifts) if means_of(keeper).is_measured else keeper.forecast().total
    return Survey(drift, sorted(found, key=lambda each: -each.drift))
