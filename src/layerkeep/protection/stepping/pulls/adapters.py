"""The implicit update for LoRA adapters, after every step.

The penalty is quadratic in B while A is held, and in A while B is held. So B is pulled first and then A,
each to the minimiser of ½ (X − free)ᵀ W (X − free) + λ · penalty, as in `proximal`. Adapters of one shape
are solved together, so the number of operations does not grow with the model's depth.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from layerkeep.adapters.layers import LoraPair
from layerkeep.curvature.fisher.eigenbasis import has_rest
from layerkeep.curvature.fisher.factors import Spectrum
from layerkeep.protection.adapter_terms import AdapterTerm, FactorNames, LowRank
from layerkeep.protection.stepping.pulls.context import PullContext
from layerkeep.protection.terms import snapshot
from layerkeep.protection.training_state import PullState
from layerkeep.system.batched import groups, per_member, stacked
from layerkeep.system.devices import is_host
from layerkeep.system.on_demand import fetched

_ITERATIONS = 2
_LEAST_INERTIA = 0.1  # of a factor's mean
_LARGEST_PULL = 1e12
_ROUNDINGS = 4


class _Member(NamedTuple):
    term: AdapterTerm
    weight: float
    names: FactorNames
    target: LowRank
    """What this adapter would have to add, for the layer to be back at its anchor."""


class _Side(NamedTuple):
    """One factor of several adapters, as [adapters, size, rank]. A is transposed."""

    names: list[str]
    spectrum: Spectrum
    others: Tensor
    free: Tensor
    last: Tensor
    inertia: Tensor | None
    """None if the optimizer does not move this factor."""


class AdapterPull:
    def __init__(self, terms: Sequence[AdapterTerm], weights: Sequence[float], step: PullContext) -> None:
        self._step, self._solutions = step, step.state.solution
        self._tried: dict[float, dict[str, Tensor]] = {}
        members = []
        for term, weight in zip(terms, weights, strict=False):
            pairs: list[LoraPair] = term.pairs(step.weights)
            for place, names in enumerate(term.factors):
                if names.up in step.sizes or names.down in step.sizes:
                    others = pairs[:place] + pairs[place + 1 :]
                    target = -term.update(others).minus(term.anchor) if others else term.anchor
                    members.append(_Member(term, weight, names, target))
        self._groups = list(groups(members, self._kind, lambda member: member.term.curvature.outputs.vectors))

    def __bool__(self) -> bool:
        return bool(self._groups)

    def solve(self, strength: float) -> dict[str, Tensor]:
        """The pulled factors, by name."""
        solution: dict[str, Tensor] = {}
        for members in self._groups:
            parts = [
                (*each.term.tensors(), *self._step.tensors_of((each.names.up, each.names.down)))
                for each in members
            ]
            with fetched(chain.from_iterable(parts)):
                up, down = self._side(members, is_up=True), self._side(members, is_up=False)
            pulls = [min(strength * member.weight, _LARGEST_PULL) for member in members]
            pull, scale = (
                per_member(pulls, up.free),
                per_member([each.names.scale for each in members], up.free),
            )
            pulled_up = _pulled(up, down, down.last, pull, scale)
            pulled_down = _pulled(down, up, pulled_up, pull, scale)
            for side, pulled in ((up, pulled_up), (down, pulled_down.mT)):
                if side.inertia is not None:
                    solution |= zip(side.names, pulled, strict=True)
        self._tried = {strength: solution}
        return solution

    def apply(self, strength: float) -> None:
        if solution := self._tried.get(strength) or self.solve(strength):
            pulled = list(solution.values())
            torch._foreach_copy_([self._step.weights[name] for name in solution], pulled)
            kept = [self._step.running(self._solutions, *each) for each in solution.items()]
            torch._foreach_copy_(kept, pulled)

    def _kind(self, member: _Member) -> Hashable:
        up, down, _ = member.names
        shapes = member.target.up.shape, self._step.weights[up].shape, member.term.curvature.shapes
        return shapes, up in self._step.sizes, down in self._step.sizes

    def _side(self, members: Sequence[_Member], is_up: bool) -> _Side:
        step, curvatures = self._step, [member.term.curvature for member in members]
        spectrum = Spectrum.stacked([each.outputs if is_up else each.inputs for each in curvatures])

        def together(tensors: Sequence[Tensor]) -> Tensor:
            stack = stacked(tensors).to(spectrum.vectors)
            return stack if is_up else stack.mT

        names = [member.names.up if is_up else member.names.down for member in members]
        weights = [step.weights[name] for name in names]
        lasts = [
            step.running(self._solutions, name, value) if name in self._solutions else value
            for name, value in zip(names, weights, strict=True)
        ]
        free, inertia = together(weights), None
        if names[0] in step.sizes:
            sizes = [step.sizes[name] for name in names]
            inertia = 1 / per_member([size.rate for size in sizes], free)
            if moments := [size.second_moment for size in sizes if size.second_moment is not None]:
                # A factor that has had no gradient yet, as A at the first step, has no step size to go by.
                roots, epsilons = together(moments).sqrt(), per_member([size.epsilon for size in sizes], free)
                inertia = (roots + epsilons) * inertia * roots.amax((1, 2), keepdim=True).sign()
        targets = together([member.target.up if is_up else member.target.down for member in members])
        last = step.starting_point(together(lasts), free)
        return _Side(names, spectrum, -targets if is_up else targets, free, last, inertia)


def start_from_here(terms: Sequence[AdapterTerm], parameters: Mapping[str, Tensor], state: PullState) -> None:
    """Before a step, for factors with no last solution. From after it, the way back is too long."""
    for name in (name for term in terms for up, down, _ in term.factors for name in (up, down)):
        if name not in state.solution:
            state.solution[name] = snapshot(parameters[name])


def _pulled(side: _Side, partner: _Side, held: Tensor, pull: Tensor, scale: Tensor) -> Tensor:
    """Conjugate gradients from the last solution. Under SGD, the first step is exact."""
    if side.inertia is None:
        return side.free
    spectrum, rank, tiny = side.spectrum, side.free.shape[-1], torch.finfo(side.free.dtype).tiny
    products = pull * partner.spectrum.gram(torch.cat([scale * held, partner.others], -1))[..., :rank]
    gram = products[:, :rank]
    gradient = spectrum.times(torch.cat([side.last, side.others], -1) @ products)
    # Dividing through keeps the products within range at any strength.
    typical = side.inertia.mean((1, 2), keepdim=True)
    stiffest = spectrum.values.amax(-1)[:, None, None] * gram.diagonal(0, 1, 2).sum(-1)[:, None, None]
    unit = 1 / (typical + stiffest).clamp(min=tiny)
    residual, gram = (side.inertia * (side.free - side.last) - gradient) * unit, gram * unit
    # A weight without gradients has almost no inertia under Adam, and would be moved without limit to cancel
    # the others' penalty. A floor damps the change but leaves the fixed point alone.
    inertia = (side.inertia.maximum((_LEAST_INERTIA * typical).minimum(stiffest)) * unit).clamp(min=tiny)

    typical, whitening = inertia.mean((1, 2), keepdim=True), inertia.rsqrt()
    damped = _damping(spectrum, gram, typical)
    solution, direction, last = side.last, torch.zeros_like(residual), None
    for _ in range(_ITERATIONS):
        step = whitening * damped(whitening * residual)
        size = _inner(residual, step)
        direction, last = step if last is None else step + direction * (size / last.clamp(min=tiny)), size
        image = inertia * direction + spectrum.times(direction @ gram)
        length = size / _inner(direction, image).clamp(min=tiny)
        solution, residual = solution + length * direction, residual - length * image
    is_pulled = (pull > 0) & (side.inertia.amax((1, 2), keepdim=True) > 0)
    return torch.where(is_pulled, solution, side.free)


def _damping(spectrum: Spectrum, gram: Tensor, typical: Tensor) -> Callable[[Tensor], Tensor]:
    """Multiplies the part along each of the spectrum's cells by typical / (typical + its value · gram)."""
    if is_host(gram.device):
        values, rotation = torch.linalg.eigh(gram)
        shares = typical / (typical + spectrum.values.unsqueeze(-1) * values.clamp(min=0).unsqueeze(1))
        return lambda matrix: spectrum.scale_cells(matrix @ rotation, shares) @ rotation.mT

    # An accelerator's eigh waits for the host, and inv_ex does not. The shift covers gram's rounding.
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    shift = _ROUNDINGS * torch.finfo(gram.dtype).eps * gram.diagonal(0, 1, 2).sum(-1)[:, None, None]
    cells = spectrum.values[..., None, None] * (gram + shift * identity).unsqueeze(1)
    typical, vectors = typical.unsqueeze(1), spectrum.vectors
    inverses = typical * torch.linalg.inv_ex(cells + typical * identity).inverse
    rest = inverses[:, -1] * has_rest(vectors)
    kept = inverses[:, :-1] - rest.unsqueeze(1)
    return lambda matrix: vectors @ ((vectors.mT @ matrix).unsqueeze(2) @ kept).squeeze(2) + matrix @ rest


def _inner(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((1, 2), keepdim=True)
