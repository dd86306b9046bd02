"""The implicit update: argmin over Δ of ½ (Δ − free)ᵀ W (Δ − free) + ½ λ Δᵀ P Δ.

W is the inverse of the optimizer's step size. Unlike a gradient step, this never overshoots.
"""

import torch
from torch import Tensor

from layerkeep.protection.terms import Term

LARGEST_PULL = 1e30
_MOST_ITERATIONS = 3
_ENOUGH_REDUCTION = 1e-2


def solve(
    term: Term, strength: float, free: Tensor, inertia: Tensor | float, start: Tensor, fixed: Tensor | None
) -> Tensor:
    """The pulled displacement. `inertia` is W, and elements marked `fixed` stay as they are in `free`."""
    if strength == 0:
        return free
    strength = min(strength, LARGEST_PULL)
    if fixed is None and (isinstance(inertia, float) or term.basis is None):
        return term.scale(free, inertia / (inertia + strength * term.values))
    if fixed is not None:
        start = torch.where(fixed, free, start)
    return _conjugate_gradients(term, strength, free, torch.as_tensor(inertia).to(free), start, fixed)


def _conjugate_gradients(
    term: Term, strength: float, free: Tensor, inertia: Tensor, start: Tensor, fixed: Tensor | None
) -> Tensor:
    """A few steps from the last solution. Each lowers the objective, and at the minimiser none moves."""
    # Dividing through keeps every product within range at any strength.
    values, inertia = term.values * (strength / (1 + strength)), inertia / (1 + strength)
    typical = inertia.mean()
    diagonal = term.diagonal() * (strength / (1 + strength))
    # The preconditioner is exact for a uniform W, for a diagonal P, and at both ends of the strength.
    balance = ((typical + diagonal) / (inertia + diagonal)).sqrt_()
    if fixed is not None:
        balance.masked_fill_(fixed, 0)
    inverse = 1 / (typical + values)

    solution, residual = start, inertia * (free - start) - term.scale(start, values)
    direction, first, last = torch.zeros_like(start), None, 1.0
    for _ in range(_MOST_ITERATIONS):
        preconditioned = balance * term.scale(balance * residual, inverse)
        size = (residual * preconditioned).sum().item()
        first = size if first is None else first
        if not size > _ENOUGH_REDUCTION**2 * first:
            break
        direction = preconditioned.add_(direction, alpha=size / last)
        product = term.scale(direction, values).addcmul_(inertia, direction)
        curvature = (direction * product).sum().item()
        if not curvature > 0:
            break
        solution = solution.add(direction, alpha=size / curvature)
        residual.sub_(product, alpha=size / curvature)
        last = size
    return solution
