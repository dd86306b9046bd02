"""How far the old tasks' predictions have drifted: measured on probes, or else from the stored curvature."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from layerkeep.calling.measuring import measuring
from layerkeep.protection.adapter_terms import adapter_energies
from layerkeep.protection.deep_calibration import concert_drift
from layerkeep.protection.memory import Memory
from layerkeep.protection.protector import Protector
from layerkeep.protection.stand_ins import nonlinear_drift
from layerkeep.protection.terms import Term
from layerkeep.system.batched import read_back
from layerkeep.system.on_demand import fetched
from layerkeep.system.sharding.gathering import gathering


@dataclass(frozen=True)
class Forecast:
    """The KL divergence from the last consolidated model's predictions, in nats a sample or token."""

    total: float
    """The mean over the old tasks."""
    layers: dict[str, float]
    """Each layer's share of the total, shallow to deep. It is empty where there is no quadratic."""
    measured: bool = False
    """Whether the total was measured on probes of every old task, and not extrapolated."""
    likelihood: str | None = None
    """Under which the drift is taken. If the tasks differ in that, all of theirs."""


@torch.no_grad()
def energy_by_layer(
    memory: Memory, parameters: Mapping[str, Tensor], known: Mapping[int, Tensor] | None = None
) -> dict[str, float]:
    """The quadratic as a mean over the tasks, raised where a deep network's second estimate is larger.

    The `known` energies, by the index of their terms, stand in for the model's own.
    """
    known = known or {}
    on_device = [
        known[index] if index in known else _energy(term, parameters)
        for index, term in enumerate(memory.terms)
    ]
    numbers = read_back(on_device + adapter_energies(memory.adapters, parameters))
    energies = list(zip(memory.term_layers(), numbers, strict=False))
    for adapter, energy in zip(memory.adapters, numbers[len(on_device) :], strict=True):
        energies.append((adapter.layer, max(energy, 0) * adapter.undecayed))
    layers, scale = {layer.name: 0.0 for layer in memory.layers}, 1 / len(memory.tasks)
    for layer, energy in energies:
        layers[layer] += energy
    if memory.concert_factor and (total := sum(layers.values())) > 0:
        is_gaussian = any(task.likelihood == "gaussian" for task in memory.tasks)
        deep = concert_drift((energy for _, energy in energies), scale * memory.concert_factor, is_gaussian)
        scale = max(scale, deep / (memory.drift_factor * total))
    return {name: scale * energy for name, energy in layers.items()}


def _energy(term: Term, parameters: Mapping[str, Tensor]) -> Tensor:
    with fetched([*(parts := term.parts(parameters)), *term.tensors()]):
        return term.energy(term.pack(parts) - term.anchor, term.curvature)


def forecast_drift(protector: Protector, samples: int | None = None, first: int = 0) -> Forecast:
    """On at most `samples` of each task's probes, from the `first` on."""
    memory, drifts = protector.memory, []
    energies = energy_by_layer(memory, protector.parameters())
    if tasks := protector.probes():
        with measuring(protector.binding.model), gathering(protector.binding.model):
            for objective, probes in tasks.values():
                size = len(probes.measuring)
                places = [(first + place) % size for place in range(min(samples or size, size))]
                drifts.append(probes.measuring.take(places).drift(objective))
    energy, unmeasured = sum(energies.values()), len(memory.tasks) - len(drifts)
    total = (sum(drifts) + unmeasured * memory.drift_factor * energy) / len(memory.tasks)
    total = max(total, nonlinear_drift(protector))
    # With no energy to go by, the drift comes from outside the protected weights.
    layers = {name: total * own / energy if energy else 0.0 for name, own in energies.items()}
    likelihood = ", ".join(dict.fromkeys(task.likelihood for task in memory.tasks if task.likelihood))
    return Forecast(total, layers if memory.has_quadratic else {}, not unmeasured, likelihood or None)
