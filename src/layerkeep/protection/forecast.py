"""How far the old tasks' predictions have drifted, from the stored curvature alone."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from layerkeep.protection.memory import Memory


@dataclass(frozen=True)
class Forecast:
    """The KL divergence from the last consolidated model's predictions, in nats a sample or token."""

    total: float
    layers: dict[str, float]
    """Each layer's share of the total, shallow to deep."""


@torch.no_grad()
def forecast_drift(
    memory: Memory, parameters: Mapping[str, Tensor], displacements: Mapping[int, Tensor] | None = None
) -> Forecast:
    """`displacements`, by the index of their terms, stand in for the model's own."""
    layers = {layer.name: 0.0 for layer in memory.layers}
    factor = memory.drift_factor / len(memory.tasks)
    for index, (term, layer) in enumerate(zip(memory.terms, memory.term_layers(), strict=True)):
        moved = (
            displacements[index]
            if displacements and index in displacements
            else term.read(parameters) - term.anchor
        )
        layers[layer] += term.energy(moved, term.curvature).item() * factor
    return Forecast(sum(layers.values()), layers)
