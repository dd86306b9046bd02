"""What the pulls of one step work on."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from layerkeep.protection.placement import Placement
from layerkeep.protection.protector import Protector
from layerkeep.protection.stepping.pulls.step_sizes import StepSize
from layerkeep.protection.training_state import PullState, Tensors
from layerkeep.system.batched import columns
from layerkeep.system.sharding.shards import as_whole


@dataclass(frozen=True)
class PullContext:
    weights: Mapping[str, Tensor]
    """By name, whole and in at least float32. Writing to them moves the model."""
    sizes: Mapping[str, StepSize]
    state: PullState
    steps: int
    placement: Placement
    were_replaced: Tensor | None
    """A flag on the device: the weights were changed from outside, and the host does not know it yet."""

    def running(self, tensors: Tensors, name: str, like: Tensor) -> Tensor:
        """The entry for the parameter `name` in one of the state's `tensors`."""
        # A force is taken back exactly as it was applied, so rounding it does no harm.
        is_force = tensors is self.state.force
        return self.placement.running(
            tensors, name, like, self.weights[name], may_round=is_force, aligned=is_force
        )

    def tensors_of(self, names: Iterable[str]) -> Iterator[Tensor | None]:
        """All that a solve reads for these parameters, beside their terms."""
        for name in names:
            yield self.weights[name]
            yield self.sizes[name].second_moment if name in self.sizes else None
            yield from (self.state.force.get(name), self.state.solution.get(name))

    def starting_point(self, last: Tensor, free: Tensor) -> Tensor:
        """Weights that were loaded must not be drawn back to the last solution."""
        if self.were_replaced is None:
            return last
        return torch.where(self.were_replaced.to(free.device), free, last)


@contextmanager
def pulling(
    protector: Protector,
    parameters: Mapping[str, Tensor],
    sizes_by_id: Mapping[int, StepSize],
    were_replaced: Tensor | None,
) -> Iterator[PullContext]:
    state, placement = protector.training.pulls, protector.binding.placement
    with torch.no_grad(), torch.autocast(next(iter(parameters.values())).device.type, enabled=False):
        sizes = {name: size for name, value in parameters.items() if (size := sizes_by_id.get(id(value)))}
        moving = [name for name in parameters if name in sizes or name in state.rates]
        wholes = {name: as_whole(value) for name, value in parameters.items()}
        with _with_remainders(wholes, moving, state.remainder, placement) as weights:
            yield PullContext(weights, sizes, state, protector.training.steps, placement, were_replaced)


@contextmanager
def _with_remainders(
    weights: Mapping[str, Tensor], names: Iterable[str], remainders: Tensors, placement: Placement
) -> Iterator[dict[str, Tensor]]:
    """`weights`, with float32 stand-ins for those in half precision, where a small pull would round away.

    At the end the stand-ins are rounded into the weights, and what was rounded off is kept for the next time.
    A remainder's own memory serves as its stand-in.
    """
    exact = {
        name: placement.running(remainders, name, weights[name], weights[name], aligned=True)
        for name in names
        if weights[name].dtype.itemsize < 4
    }
    pairs = [lists for lists, _ in columns(((exact[name], weights[name]), None) for name in exact)]
    try:
        for sums, halves in pairs:
            torch._foreach_add_(sums, halves)
        yield {**weights, **exact}
        for sums, halves in pairs:
            torch._foreach_copy_(halves, sums)
            torch._foreach_sub_(sums, halves)
    except BaseException:
        remainders.clear()  # they hold whole weights now
        raise
