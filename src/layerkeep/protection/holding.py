"""Holding the weights that came into training after their importance could have been measured."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

import torch
from torch import Tensor

from layerkeep.protection.memory import Memory
from layerkeep.protection.placement import Placement
from layerkeep.protection.terms import DiagonalTerm, snapshot
from layerkeep.system.batched import read_back


@torch.inference_mode(False)
def with_holds(
    memory: Memory, names: Sequence[str], parameters: Mapping[str, Tensor], placement: Placement
) -> Memory:
    """Each gets a term at its present weights, in the layer whose parameters are named most alike.

    Which of its directions matter is unknown, so all count as the stiffest one that was measured anywhere.
    """
    stiffest = [term.values.max() for term in memory.terms] + [
        term.curvature.outputs.values.max() * term.curvature.inputs.values.max() for term in memory.adapters
    ]
    value, terms, layers = max(read_back(stiffest)), list(memory.terms), list(memory.layers)
    homes = {name: place for place, layer in enumerate(layers) for name in layer.parameters}
    for name in names:
        anchor = snapshot(parameters[name])
        terms.append(DiagonalTerm((name,), anchor, torch.full_like(anchor, value)))
        terms[-1].follow(parameters[name], placement)
        if name not in homes:
            _, home = max((_shared_steps(name, known), place) for known, place in homes.items())
            layers[home] = replace(layers[home], parameters=(*layers[home].parameters, name))
    return replace(memory, terms=terms, layers=layers)


def _shared_steps(one: str, other: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, one.split("."), other.split("."))))
