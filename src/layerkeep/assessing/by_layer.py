"""An update, layer by layer: how far each moved, and what drift that causes by itself."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from layerkeep.adapters.names import (
    factors_of,
    is_down_factor,
    is_factor,
    plain_name,
)
from layerkeep.adapters.variants import owner_of
from layerkeep.assessing.update import Update
from layerkeep.calling.measuring import measuring
from layerkeep.calling.objective import Objective
from layerkeep.calling.precision import full_precision
from layerkeep.calling.probes import Probes
from layerkeep.calling.sampling import Sample
from layerkeep.curvature.hessian.sensitivity import top_eigenvalues
from layerkeep.layers import Layer, LayerSpec, find_layers
from layerkeep.system.progress import tracked


def layers_of(update: Update, objective: Objective, sample: Sample, spec: LayerSpec) -> list[Layer]:
    """All of the model's layers, each with only its tensors that changed."""
    update.train_only(update.tensors)
    with measuring(update.model):
        layers = find_layers(update.model, spec, lambda: objective.predict(sample.first(1).batch))
    owner = {name: layer.name for layer in layers for name in layer.parameters}
    for buffer in update.after.keys() - owner.keys():
        owner[buffer] = owner[_nearest(buffer, list(owner))]
    for name in filter(is_down_factor, update.after):  # neither factor does anything without the other
        owner[name] = owner[factors_of(name)[1]]
    members: dict[str, list[str]] = {plain_name(f"{layer.name}.")[:-1]: [] for layer in layers}
    for name in update.after:
        members[plain_name(f"{owner[name]}.")[:-1]].append(name)
    return [Layer(name, depth, tuple(own)) for depth, (name, own) in enumerate(members.items(), 1)]


def _nearest(name: str, others: Sequence[str]) -> str:
    """The last of `others` in the innermost module that holds any of them and `name`."""
    module = name
    while module := module.rpartition(".")[0]:
        if inside := [other for other in others if other.startswith(f"{module}.")]:
            return inside[-1]
    return others[-1]


def drifts_alone(
    update: Update, objective: Objective, sample: Sample, layers: Sequence[Layer], seed: int
) -> dict[str, float]:
    update.load(update.before.items())
    with measuring(update.model):
        probes = Probes.record(objective, sample, seed)
    drifts = {}
    for layer in tracked(layers, "Measuring each layer's update"):
        update.load((name, update.after[name]) for name in layer.parameters)
        with measuring(update.model):
            drifts[layer.name] = probes.drift(objective) if layer.parameters and probes else 0.0
        update.load((name, update.before[name]) for name in layer.parameters)
    return drifts


@torch.no_grad()
def distance(update: Update, layer: Layer) -> float:
    squares = 0.0
    for name in layer.parameters:
        if not is_factor(name):
            squares += update.change(name).square().sum().item()
        elif is_down_factor(name):
            adapted, adapter = owner_of(update.model, name)
            down, up = (update.after[factor].flatten(1).cpu().double() for factor in factors_of(name))
            squares += (adapted.scaling[adapter] ** 2 * ((up.T @ up) * (down @ down.T)).sum()).item()
    return math.sqrt(max(squares, 0))


def eigenvalues_of(
    update: Update, objective: Objective, sample: Sample, layers: Sequence[Layer], seed: int
) -> dict[str, float]:
    """At the base, in the weights that changed."""
    weights = {name for name, tensor in update.tensors.items() if type(tensor) is torch.nn.Parameter}
    moved = [
        replace(layer, parameters=own)
        for layer in layers
        if (own := tuple(filter(weights.__contains__, layer.parameters)))
    ]
    update.load(update.before.items())
    update.train_only(name for layer in moved for name in layer.parameters)
    with measuring(update.model), full_precision(update.model):
        found = top_eigenvalues(objective, sample, moved, seed) if moved else {}
    return {layer.name: found.get(layer.name, 0.0) for layer in layers}
