"""The implicit update: argmin over Δ of ½ (Δ − free)ᵀ W (Δ − free) + ½ λ Δᵀ P Δ.

W is the inverse of the optimizer's step size. Unlike a gradient step, this never overshoots. No branch
depends on a tensor's value, so a device never waits for the host.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from layerkeep.protection.stepping.pulls.bundles import Bundle
from layerkeep.system.batched import per_member

LARGEST_PULL = 1e30
_ITERATIONS = 2
_ENOUGH_REDUCTION = 1e-2
_WITHIN = (1, 2, 3)  # a member's groups, outputs and inputs


class Solution(NamedTuple):
    displacement: Tensor
    curved: Tensor | None = None
    """P times the displacement, where that is known."""


class Problem(NamedTuple):
    bundle: Bundle
    free: Tensor
    """The displacement that the optimizer alone would have reached."""
    inertia: Tensor | float
    """W."""
    last: Solution
    fixed: Tensor | None
    """Marks the elements that the optimizer does not move."""

    @property
    def has_closed_form(self) -> bool:
        return self.fixed is None and (isinstance(self.inertia, float) or self.bundle.is_diagonal)


def solve(problem: Problem, strengths: Sequence[float]) -> Solution:
    """With a strength for each member. Either all of them are 0, or none."""
    if not any(strengths):
        return Solution(problem.free)
    values = problem.bundle.stack(lambda term: term.values)
    strength = per_member([min(each, LARGEST_PULL) for each in strengths], values)
    if problem.has_closed_form:
        shares = problem.inertia / (problem.inertia + strength * values)
        return Solution(problem.bundle.scale(problem.free, shares))
    return _conjugate_gradients(problem, values, strength)


def _conjugate_gradients(problem: Problem, values: Tensor, strength: Tensor) -> Solution:
    """A few steps from the last solution. Each lowers the objective, and at the minimiser none moves."""
    bundle, free, fixed, (solution, curved) = problem.bundle, problem.free, problem.fixed, problem.last
    if fixed is not None:
        solution, curved = torch.where(fixed, free, solution), None
    curved = bundle.scale(solution, values) if curved is None else curved
    # Dividing through keeps every product within range at any strength.
    share, inertia = strength / (1 + strength), problem.inertia / (1 + strength)
    residual = (free - solution).mul_(inertia).addcmul_(curved, share, value=-1)
    preconditioner = _Preconditioner(bundle, values, share, inertia, fixed)

    first = last = direction = curved_direction = None
    for iteration in range(_ITERATIONS):
        if fixed is not None:
            residual.masked_fill_(fixed, 0)
        step, curved_step = preconditioner.step(residual)
        size = _inner(residual, step)
        first = size if first is None else first
        is_open = size > _ENOUGH_REDUCTION**2 * first
        # What has overflowed takes a step of length 0.
        step, curved_step = step.nan_to_num_(0, 0, 0), curved_step.nan_to_num_(0, 0, 0)
        if last is not None and direction is not None and curved_direction is not None:
            is_open &= last > 0
            keep = torch.where(is_open, size / last, 0)
            step, curved_step = step.addcmul_(direction, keep), curved_step.addcmul_(curved_direction, keep)
        direction, curved_direction = step, curved_step
        product = (preconditioner.inertia * direction).addcmul_(curved_direction, share)
        curvature = _inner(direction, product)
        is_open &= curvature > 0
        length, last = torch.where(is_open, size / curvature, 0), torch.where(is_open, size, 0)
        solution, curved = solution.addcmul(direction, length), curved.addcmul(curved_direction, length)
        if iteration < _ITERATIONS - 1:
            residual.addcmul_(product, length, value=-1)
    return Solution(solution, curved)


class _Preconditioner:
    """The inverse of λP + the mean of W for a member whose penalty is stiff, and that of W for the others."""

    def __init__(
        self, bundle: Bundle, values: Tensor, share: Tensor, inertia: Tensor, fixed: Tensor | None
    ) -> None:
        # Adam gives a weight without gradients almost no inertia, and the solution would move it without
        # limit to cancel the others' penalty. A floor damps the change but leaves the fixed point alone.
        floor, stiffest = inertia.mean(_WITHIN, keepdim=True), share * values.amax(_WITHIN, keepdim=True)
        self.inertia = inertia.clamp(min=floor.minimum(stiffest))
        is_stiff, self._typical = stiffest > floor, self.inertia.mean(_WITHIN, keepdim=True)
        self._bundle, self._values, self._fixed = bundle, values, fixed
        self._stiff, self._unshared = is_stiff.to(values.dtype), torch.where(is_stiff, 1 / share, 0)
        self._divisor = torch.addcmul(self._stiff, self.inertia, 1 - self._stiff)
        self._cells = torch.where(is_stiff, 1 / (self._typical + share * values), values)

    def step(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The step, and P times it. For both kinds of member, one product in the eigenbasis gives them."""
        divided = residual / self._divisor
        scaled = self._bundle.scale(divided, self._cells)
        step = divided.lerp_(scaled, self._stiff)
        if self._fixed is not None:
            return step.masked_fill_(self._fixed, 0), self._bundle.scale(step, self._values)
        # For a stiff member, (typical + λP) step is the residual itself.
        rest = residual.addcmul(step, self._typical, value=-1)
        return step, scaled.mul_(1 - self._stiff).addcmul_(rest, self._unshared)


def _inner(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(_WITHIN, keepdim=True)
