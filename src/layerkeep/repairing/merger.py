"""The weights of a merge, by the average or by the solve, made one layer at a time."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from layerkeep.assessing import kinship
from layerkeep.calling.prediction import working_dtype
from layerkeep.calling.shelf import Shelf
from layerkeep.repairing.merge_check import Closeness, Task
from layerkeep.repairing.merged_head import MergedHead, names_in
from layerkeep.repairing.moments import Site, find_sites, in_groups, measure_moments
from layerkeep.repairing.solve import solve_site
from layerkeep.system import offloading
from layerkeep.system.computed import Computed, InFile, assign, is_computed, make_real, same_values, swap
from layerkeep.system.model_copies import stop_sharing
from layerkeep.system.on_demand import fetched, present, store_of


class Merger:
    """Sets the weights of `merged`, which starts on the first tuning's storage, in either way.

    Where a tuning does not hold a weight in memory, the merge does not either, until it is `finished`.
    """

    def __init__(self, merged: nn.Module, tasks: Sequence[Task], head: MergedHead | None) -> None:
        self._merged, self._tasks, self._head = merged, tasks, head
        self._weights = [_weights(task.objective.model) for task in tasks]
        self._in_head = names_in(head.path if head else None)
        self._differing = {
            name
            for name, first in self._weights[0].items()
            if name not in self._in_head
            and not all(same_values(own[name], first) for own in self._weights[1:])
        }
        tensors = kinship.float_tensors(merged)
        waiting = [name for name in self._differing if any(is_computed(own[name]) for own in self._weights)]
        swap(merged, {id(tensors[name]): self._average_of(name, tensors[name]) for name in waiting})
        make_real(merged, [tensors[name] for name in self._in_head & tensors.keys()])
        self._tensors = kinship.float_tensors(merged)

    def average(self) -> None:
        for name in self._differing:
            assign(self._tensors[name], self._average_of(name, self._tensors[name]))
        if self._head:
            self._head.install(self._merged, None)

    def solve(self) -> None:
        """What the solve does not know stays as it is."""
        first, shelf = self._tasks[0], Shelf()
        sites = find_sites(first.objective, first.fitted.first(1).batch, self._differing | self._in_head)
        for group in in_groups(sites, copies=1):
            for site, *moments in zip(group, *self._moments_by_task(group), strict=True):
                self._solve_site(site, moments, shelf)

    def closeness(self) -> list[Closeness]:
        found = []
        for number, task in enumerate(self._tasks):
            with _its_turn(task), self._head.seen_by(number, self._merged) if self._head else nullcontext():
                found.append(task.closeness(self._merged))
        return found

    def finished(self, base: Mapping[str, Tensor] | None, on_cpu: bool) -> nn.Module:
        """Given the `base`'s tensors, the result takes over their storage, and shares what is unchanged."""
        if on_cpu:
            offloading.gather_on_cpu(self._merged)
            self._tensors = kinship.float_tensors(self._merged)
        if base is None:
            stop_sharing(self._merged, keep=[self._tensors[name] for name in self._differing])
        else:
            self._part_untied_weights()
        spare, offloaded = _untied(base or {}), offloading.offloaded_parameters(self._merged)
        contents = {
            id(own): _written_over(spare.get(name), own.data)
            for name, own in self._tensors.items()
            if is_computed(own) and id(own) not in offloaded
        }
        swap(self._merged, contents)
        shelf = Shelf()
        for tensor in map(self._tensors.__getitem__, self._differing):
            if id(tensor) in offloaded and is_computed(tensor):  # an average would follow the tunings
                assign(tensor, shelf.keep(present(tensor.data)))
        offloading.offload_again(self._merged)
        return self._merged.eval()

    def _average_of(self, name: str, like: Tensor) -> Tensor:
        return Computed.like(like, partial(_mean, [own[name] for own in self._weights], like.device))

    def _moments_by_task(self, group: Sequence[Site]) -> list[list[Tensor]]:
        """They wait in a file, so that more tasks take no more memory."""
        shelf, by_task = Shelf(), []
        devices = [next(self._merged.get_submodule(site.paths[0]).parameters()).device for site in group]
        for task in self._tasks:
            with _its_turn(task):
                by_task.append(
                    list(map(shelf.keep, measure_moments(task.objective, task.fitted, group), devices))
                )
        return by_task

    def _solve_site(self, site: Site, moments: Sequence[Tensor], shelf: Shelf) -> None:
        head, alike = self._head, [1.0] * len(self._tasks)
        paths = [path for path in site.paths if not (head and path == head.path)]
        for name, value in solve_site(self._merged, paths, moments, alike, self._weights):
            tensor = self._tensors[name]
            assign(tensor, shelf.keep(value, tensor.device) if is_computed(tensor) else value)
        if head and head.path in site.paths:
            head.install(self._merged, moments)

    def _part_untied_weights(self) -> None:
        seen = set()
        for tensor in self._merged.parameters():
            if type(tensor) is nn.Parameter:
                if tensor.data_ptr() in seen:
                    tensor.data = tensor.data.clone()
                seen.add(tensor.data_ptr())


def _weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in kinship.float_tensors(model).items()}


def _mean(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    total = torch.zeros(tensors[0].shape, dtype=working_dtype(tensors[0].dtype), device=device)
    for tensor in tensors:
        total += present(tensor).to(device)
    return total.div_(len(tensors))


def _its_turn(task: Task) -> AbstractContextManager[None]:
    """A tuning that lies in its files is read once for all the passes that follow."""
    return fetched(own for own in task.objective.model.parameters() if isinstance(store_of(own), InFile))


def _untied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those in memory under one name. The other end of a tied one may still need it."""
    held = {name: tensor for name, tensor in tensors.items() if type(tensor) is Tensor}
    uses = Counter(tensor.data_ptr() for tensor in held.values())
    return {name: tensor for name, tensor in held.items() if uses[tensor.data_ptr()] == 1}


def _written_over(place: Tensor | None, value: Tensor) -> Tensor:
    """`value` in memory: at `place`, if it fits there."""
    if place is None or (place.shape, place.dtype, place.device) != (value.shape, value.dtype, value.device):
        return value.clone()
    return place.copy_(present(value))
