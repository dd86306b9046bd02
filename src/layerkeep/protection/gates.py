"""Measuring the importance of a branch behind a gate that is still exactly 0, as in a fresh adapter.

Nothing in such a branch has a gradient, yet it changes the outputs once training opens the gate. So it is
measured again with the gates opened at random, about as far as their own importance will let them go.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from layerkeep.protection.terms import Term
from layerkeep.protection.trials import normal_noise, stepped, swapped

_OPENING_DRIFT = 0.3  # nats, of all gates together
# Training opens the gates in another direction, so no direction behind them is left free.
_FLOOR = 0.01  # of a term's largest value


def with_gated_branches(
    terms: Sequence[Term], measure: Callable[[], list[Term]], parameters: Mapping[str, Tensor], seed: int
) -> list[Term]:
    """`terms`, with what `measure` finds behind the gates in place of those without any importance."""
    found, opened = {term.names: term for term in terms}, dict[str, Tensor]()
    while blind := [names for names, term in found.items() if not term.values.any()]:
        gates = [
            term
            for names, term in found.items()
            if names not in blind and names[0] not in opened and not parameters[names[0]].detach().any()
        ]
        if not gates:
            break
        for gate in gates:
            opened |= _opened(gate, _OPENING_DRIFT / len(gates), parameters, seed + len(opened))
        with swapped(parameters, opened):  # a branch may hold further gates, which the next round opens
            behind = [term for term in measure() if term.names in blind]
        found |= {
            term.names: replace(term, values=term.values + _FLOOR * term.values.max()) for term in behind
        }
    return list(found.values())


@torch.no_grad()
def _opened(gate: Term, drift: float, parameters: Mapping[str, Tensor], seed: int) -> dict[str, Tensor]:
    noise = {name: each.sign_() for name, each in normal_noise(parameters, gate.names, seed)}
    energy = gate.energy(gate.read(noise), gate.values).item()
    return stepped(parameters, noise, math.sqrt(drift / max(energy, drift)))
