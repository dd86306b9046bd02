"""The implicit update for a diagonal importance, which runs after every step."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from layerkeep.protection.stepping.pulls.context import PullContext
from layerkeep.protection.stepping.pulls.proximal import LARGEST_PULL
from layerkeep.protection.stepping.pulls.step_sizes import StepSize
from layerkeep.protection.terms import DiagonalTerm, Term, corner
from layerkeep.system.batched import columns, room
from layerkeep.system.devices import is_host
from layerkeep.system.on_demand import present

_MOST_PULLED_TOGETHER = 2**14  # on the CPU, where a batched operation is only a loop

_Row = tuple[list[Tensor], tuple[float, float]]


class DiagonalPull:
    """Moves each weight the share λP / (W + λP) of its way to the centre.

    On the CPU the time goes into passes over memory. So there, while SGD's rate and the strength stay as they
    are, the shares are kept, and a single pass is left.
    """

    def __init__(self) -> None:
        self._last: dict[str, tuple[Tensor, float, Tensor | None]] = {}
        """By name: the values, the pull, and the shares if that pull has come twice."""

    def pull(
        self, terms: Sequence[Term], weights: Sequence[float], strength: float, step: PullContext
    ) -> list[Term]:
        """Pull those of the terms that are diagonal and not waiting already, and return the others."""
        pulls, others = [], []
        # Backwards, since the weights that the optimizer wrote last may still be in the cache.
        for term, weight in zip(reversed(terms), reversed(weights), strict=True):
            if not isinstance(term, DiagonalTerm) or term.names[0] in step.state.rates:
                others.append(term)
            elif size := step.sizes.get(term.names[0]):
                pulls.append((term.parts(step.weights)[0], term, strength * weight, size))
        self.pull_(pulls)
        return others[::-1]

    def pull_(self, pulls: Iterable[tuple[Tensor, DiagonalTerm, float, StepSize]]) -> None:
        """Each is the weights, their term, its strength and their step size."""
        rows: list[_Row] = []
        known, last, self._last = [], self._last, {}
        for weights, term, strength, size in pulls:
            pull = min(strength * size.rate, LARGEST_PULL)
            if pull < 1 / LARGEST_PULL:
                continue
            tensors, name = [weights, term.centre, term.values], term.names[0]
            is_on_host = is_host(weights.device) and type(term.values) is Tensor
            if size.second_moment is not None:
                tensors.append(corner(size.second_moment, weights.shape))
            elif is_on_host:
                values, before, shares = last.get(name, (None, 0.0, None))
                if values is term.values and before == pull:
                    shares = term.values / (term.values + 1 / pull) if shares is None else shares
                    self._last[name] = term.values, pull, shares
                    known.append((weights, term.centre, shares))
                    continue
                self._last[name] = term.values, pull, None
            numbers = 1 / pull, max(size.epsilon / pull, 1 / LARGEST_PULL)
            if is_on_host and weights.numel() > _MOST_PULLED_TOGETHER:
                _pull_in_pieces(tensors, *numbers)
            else:
                rows.append((tensors, numbers))
        if known:
            torch._foreach_lerp_(*map(list, zip(*known, strict=True)))
        for lists, numbers in columns(rows):
            _pull_together(lists, *numbers)


def _pull_together(lists: Sequence[list[Tensor]], inertia: float, least: float) -> None:
    weights, centres, values = lists[0], lists[1], list(map(present, lists[2]))
    if len(lists) == 3:
        totals = torch._foreach_add(values, inertia)
    else:
        moments: Sequence[Tensor] = lists[3]
        if moments[0].dtype != values[0].dtype:  # no operation casts many tensors, but one copies them
            moments = torch._foreach_neg(values)
            torch._foreach_copy_(moments, lists[3])
        totals = torch._foreach_sqrt(list(moments))
        torch._foreach_mul_(totals, inertia)
        torch._foreach_add_(totals, least)
        torch._foreach_add_(totals, values)
    torch._foreach_lerp_(weights, centres, torch._foreach_div(values, totals))


def _pull_in_pieces(tensors: Sequence[Tensor], inertia: float, least: float) -> None:
    """One large parameter on the CPU, a cache's worth at a time."""
    rows = max(1, len(tensors[0]) * room(tensors[0].device) // tensors[0].numel())
    buffer, one = torch.empty_like(tensors[2][:rows]), tensors[2].new_ones(())
    for weights, centre, values, *moment in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
        total = buffer[: len(values)]
        if moment:
            # The root as 1 / rsqrt: the CPU's sqrt is slower, and several times so on zeros.
            torch.rsqrt(moment[0].to(total.dtype), out=total)
            torch.addcdiv(values, one, total, value=inertia, out=total).add_(least)
        else:
            torch.add(values, inertia, out=total)
        weights.lerp_(centre, torch.div(values, total, out=total))
