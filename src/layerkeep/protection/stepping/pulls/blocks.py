"""The pull that waits: one implicit update for all the steps since the last.

A Kronecker block costs several matrix products, so it is solved every few steps, and in between the last
solution's force is applied again. At a minimiser that force cancels the task's gradient at every step, so the
interval does not move the fixed point. Under a budget, diagonal terms wait with the blocks.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from layerkeep.protection.stepping.pulls.bundles import Bundle, bundles
from layerkeep.protection.stepping.pulls.context import PullContext
from layerkeep.protection.stepping.pulls.proximal import Problem, Solution, solve
from layerkeep.protection.terms import Term, corner
from layerkeep.protection.training_state import LONGEST_INTERVAL, Tensors
from layerkeep.system.batched import columns, stacked
from layerkeep.system.devices import is_host
from layerkeep.system.on_demand import fetched

# P times the last solution is carried along, and computed afresh this often to shed its rounding errors.
_INTERVALS_CARRIED = 32
_FEWEST_WEIGHTS_TO_WAIT = 10_000

_Solved = tuple[Problem, list[Tensor], Solution]
"""With the weights as the optimizer alone would have left them."""


def wait_for_pull(terms: Sequence[Term], step: PullContext) -> bool:
    """Add this step to what is due, apply the last force again, and say whether it is time to solve."""
    state, waiting, forced = step.state, 0, []
    for term in reversed(terms):
        for name, part in zip(term.names, term.parts(step.weights), strict=True):
            if (size := step.sizes.get(name)) is None:
                continue
            waiting += part.numel()
            state.rates[name] = state.rates.get(name, 0.0) + size.rate
            if name in state.force:
                forced.append(((part, step.running(state.force, name, part)), size.rate))
    for (parts, forces), rate in columns(forced):
        torch._foreach_sub_(parts, forces, alpha=rate)
    state.steps_since_pull += 1
    return waiting < _FEWEST_WEIGHTS_TO_WAIT or state.steps_since_pull >= _interval(step)


def _interval(step: PullContext) -> int:
    # A long interval resonates with a momentum above 0.9. A task's first steps are its largest.
    momentum = max(size.momentum for size in step.sizes.values())
    stable = round(LONGEST_INTERVAL * min(1.0, 10 * (1 - momentum)))
    return min(stable, step.steps // 4)


class BlockPull:
    """`weights` are the schedule's, one for each term."""

    def __init__(self, terms: Sequence[Term], weights: Sequence[float], step: PullContext) -> None:
        self._terms, self._weights, self._step, self._state = terms, weights, step, step.state
        self._tried: dict[float, list[_Solved]] = {}

    def energies(self, strength: float) -> dict[int, Tensor]:
        """What the terms that are due would come to after `apply`, by their index."""
        solved: Iterable[_Solved] = self._solved(strength)
        if self._step.placement.is_plain:  # otherwise there is room for only one bundle at a time
            self._tried = {strength: (solved := list(solved))}
        energies: dict[int, Tensor] = {}
        for problem, _, solution in solved:
            energies |= zip(
                problem.bundle.indices, problem.bundle.energies(solution.displacement), strict=True
            )
        return energies

    def apply(self, strength: float) -> None:
        for solved in self._tried.get(strength) or self._solved(strength):
            self._write(*solved)
        self._state.rates.clear()
        self._state.steps_since_pull = 0

    def _solved(self, strength: float) -> Iterator[_Solved]:
        rates = self._state.rates
        due = [
            (index, term) for index, term in enumerate(self._terms) if not rates.keys().isdisjoint(term.names)
        ]
        for bundle in bundles(due, self._circumstances):
            parts = [(*term.tensors(), *self._step.tensors_of(term.names)) for term in bundle.terms]
            with fetched(chain.from_iterable(parts)):
                problem, unpulled = self._problem(bundle)
                solution = solve(problem, [strength * self._weights[index] for index in bundle.indices])
            yield problem, unpulled, solution

    def _circumstances(self, index: int) -> Hashable:
        """Terms can be solved together where these agree."""
        found: list[Hashable] = [self._weights[index] == 0]
        for name in self._terms[index].names:
            size, state = self._step.sizes.get(name), self._state
            found += state.rates.get(name), size and (size.epsilon, size.second_moment is None)
            found += name in state.force, name in state.solution, name in state.curved
        return tuple(found)

    def _problem(self, bundle: Bundle) -> tuple[Problem, list[Tensor]]:
        state, first = self._state, bundle.terms[0]
        unpulled, inertias = [], []
        for place, name in enumerate(first.names):
            weights = stacked(parts := self._parts(bundle, place)).to(bundle.dtype)
            if name in state.rates and name in state.force:
                forces = self._running(self._state.force, bundle, place, parts[0])
                weights = weights.add(stacked(forces), alpha=state.rates[name])
            unpulled.append(weights)
            inertias.append(self._inertia(bundle, place))
        free = bundle.pack(unpulled) - bundle.stack(lambda term: term.centre)
        moving = [inertia for inertia in inertias if inertia is not None]
        fixed, inertia = None, moving[0]
        if len(moving) < len(inertias):
            marks = [torch.full_like(part, own is None) for part, own in zip(unpulled, inertias, strict=True)]
            fixed = bundle.pack(marks).bool()
        if not all(isinstance(own, float) and own == inertia for own in moving):
            inertia = bundle.pack([_spread(*pair, inertia) for pair in zip(inertias, unpulled, strict=True)])
        problem = Problem(bundle, free, inertia, Solution(free), fixed)
        if not problem.has_closed_form:
            problem = problem._replace(last=self._last(bundle, free))
        return problem, unpulled

    def _last(self, bundle: Bundle, free: Tensor) -> Solution:
        state, first, curved = self._state, bundle.terms[0], None
        if first.names[0] not in state.solution:
            return Solution(free)
        is_fresh = self._step.steps // LONGEST_INTERVAL % _INTERVALS_CARRIED > 0
        if first.names[0] in state.curved and is_fresh and self._carries(free):
            curved = stacked(self._running(self._state.curved, bundle, 0, first.anchor))
        last = stacked(self._running(self._state.solution, bundle, 0, first.anchor))
        return Solution(self._step.starting_point(last, free), curved)

    def _carries(self, like: Tensor) -> bool:
        """Keeping P times the solution saves a third of the products, for as much memory as the weights."""
        return is_host(like.device) and self._step.placement.is_plain

    def _inertia(self, bundle: Bundle, place: int) -> Tensor | float | None:
        names, sizes = bundle.names(place), self._step.sizes
        if (rate := self._state.rates.get(names[0])) is None:
            return None
        if (size := sizes.get(names[0])) is None or size.second_moment is None:
            return 1 / rate
        shape = bundle.terms[0].shapes[place]
        moments = [
            corner(moment, shape) for name in names if (moment := sizes[name].second_moment) is not None
        ]
        return stacked(moments).to(bundle.dtype).sqrt().add_(size.epsilon).div_(rate)

    def _write(self, problem: Problem, unpulled: list[Tensor], solution: Solution) -> None:
        bundle, first, state = problem.bundle, problem.bundle.terms[0], self._state
        moves = bundle.unpack(problem.free - solution.displacement)
        for place, (name, weights, move) in enumerate(zip(first.names, unpulled, moves, strict=True)):
            if rate := state.rates.get(name):
                # As a change, so that a strength of 0 leaves the optimizer's result untouched.
                torch._foreach_copy_(parts := self._parts(bundle, place), list(weights - move))
                torch._foreach_copy_(self._running(state.force, bundle, place, parts[0]), list(move / rate))
        if problem.has_closed_form:
            return
        kept = self._running(state.solution, bundle, 0, first.anchor)
        torch._foreach_copy_(kept, list(solution.displacement))
        if solution.curved is not None and self._carries(solution.curved):
            torch._foreach_copy_(self._running(state.curved, bundle, 0, first.anchor), list(solution.curved))
        else:
            for name in bundle.names(0):
                self._state.curved.pop(name, None)

    def _parts(self, bundle: Bundle, place: int) -> list[Tensor]:
        return [term.parts(self._step.weights)[place] for term in bundle.terms]

    def _running(self, tensors: Tensors, bundle: Bundle, place: int, like: Tensor) -> list[Tensor]:
        return [self._step.running(tensors, name, like) for name in bundle.names(place)]


def _spread(inertia: Tensor | float | None, like: Tensor, other: Tensor | float) -> Tensor:
    """One for each element. What does not move is given the mean of the `other` part, which does."""
    if inertia is None and isinstance(other, Tensor):
        return other.flatten(1).mean(1).view(-1, *[1] * (like.ndim - 1)).expand_as(like)
    inertia = other if inertia is None else inertia
    return inertia if isinstance(inertia, Tensor) else torch.full_like(like, inertia)
