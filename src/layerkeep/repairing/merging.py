"""`layerkeep.merge`: several tunings of one base as one model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from layerkeep.adapters.merging import as_whole, tied_ends, untie
from layerkeep.assessing import inputs, kinship
from layerkeep.calling.batches import Batch
from layerkeep.calling.objective import Forward
from layerkeep.kinds import kind_of
from layerkeep.kinds.classifier import class_names, head_path
from layerkeep.repairing.merge_check import Closeness, MergeReport, Task, with_held_out
from layerkeep.repairing.merged_head import MergedHead
from layerkeep.repairing.merged_settings import with_merged_settings
from layerkeep.repairing.moments import find_sites, in_groups, measure_moments
from layerkeep.repairing.solve import solve_site
from layerkeep.system.checks import check_count
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.model_copies import sharing_copy, stop_sharing

_PAIRS = "Give a list of at least two pairs, as in [(tuned_a, data_a), (tuned_b, data_b)]."


@torch.inference_mode(False)
def merge(
    base: nn.Module,
    tunings: Iterable[tuple[nn.Module, Iterable[Batch]]],
    *,
    samples: int = 256,
    seed: int = 0,
    forward: Forward | None = None,
    likelihood: str | None = None,
    report: Callable[[MergeReport], object] | None = print,
) -> nn.Module:
    """One model that acts like each tuning on that tuning's inputs, from forward passes alone.

    A solve for each layer and the plain average are both checked on held-out inputs, and the better is kept.
    The result is a whole model, also where the tunings are adapters. If classifiers have different classes,
    it has all of them, in the order in which they first appear. The given models are not changed.

    Args:
        base: The model that all tunings started from. It may be an encoder without their heads.
        tunings: Pairs of a tuned model and batches of its task's inputs, which need no labels.
        samples: How many of each task to fit on. A quarter as many more are drawn for the check.
        seed: For the draw.
        forward: (model, batch) -> outputs, for any other call.
        likelihood: For the check, as in `Keeper.consolidate`. By default "categorical", where that fits.
        report: Is given each task's result, which prints as a table and has `to_dict()`. None keeps quiet.

    Examples:
        Two tasks use different inputs of one layer, so the merge can give each what it needs.

        >>> import copy, torch
        >>> base = torch.nn.Linear(2, 1, bias=False)
        >>> base.weight.data = torch.tensor([[9.0, 9.0]])
        >>> one, other = copy.deepcopy(base), copy.deepcopy(base)
        >>> one.weight.data[0, 0], other.weight.data[0, 1] = 10.0, 7.0
        >>> tunings = [(one, [torch.tensor([[1.0, 0.0]])]), (other, [torch.tensor([[0.0, 1.0]])])]
        >>> merged = merge(base, tunings, report=None)
        >>> merged.weight.data.round(decimals=3)
        tensor([[10.,  7.]])
    """
    check_count("samples", samples)
    pairs = list(tunings) if isinstance(tunings, Iterable) else []
    if len(pairs) < 2 or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise LayerkeepError(f"A merge needs tuned models with their data. {_PAIRS}")
    given = {f"tuning {number}": model for number, (model, _) in enumerate(pairs, 1)}
    models = [as_whole(role, kinship.checked_model(role, model)) for role, model in given.items()]
    if not all(map(tied_ends, models)):
        models = [untie(sharing_copy(model)) if tied_ends(model) else model for model in models]
    base = as_whole("the base", kinship.checked_base(base, pairs[0][0]))
    earlier = kinship.base_tensors(base, models[0])
    path = head_path(models[0]) if kind_of(models[0]).has_classes else None
    _check(earlier, models, _names_in(path))
    of_base = earlier.get(f"{path}.weight".lstrip("."))
    head = None if path is None else MergedHead(path, of_base, class_names(base), models)

    merged = with_merged_settings(sharing_copy(models[0]), base, models)
    tasks = [
        Task(*inputs.first_call(model, data, with_held_out(samples), seed, forward, likelihood), forward)
        for model, (_, data) in zip(models, pairs, strict=True)
    ]
    merger = _Merger(merged, tasks, None if head is None or head.is_shared else head)
    merger.average()
    of_average = merger.closeness()
    merger.solve()
    result = MergeReport(tasks, {"solve": merger.closeness(), "average": of_average})
    if result.method == "average":
        merger.average()
    if report:
        report(result)
    return merger.finished()


class _Merger:
    """Sets the weights of `merged`, which starts on the first tuning's storage, in either way."""

    def __init__(self, merged: nn.Module, tasks: Sequence[Task], head: MergedHead | None) -> None:
        self._merged, self._tasks, self._head = merged, tasks, head
        self._tensors = kinship.float_tensors(merged)
        self._weights = [_weights(task.objective.model) for task in tasks]
        self._in_head = _names_in(head.path if head else None)
        self._differing = {
            name
            for name, first in self._weights[0].items()
            if name not in self._in_head and not all(own[name].equal(first) for own in self._weights)
        }

    def average(self) -> None:
        for name in self._differing:
            tensor = self._tensors[name]
            tensor.data = torch.stack([own[name].to(tensor) for own in self._weights]).mean(0)
        if self._head:
            self._head.install(self._merged, None)

    def solve(self) -> None:
        """What the solve does not know stays as it is."""
        first, head, alike = self._tasks[0], self._head, [1.0] * len(self._tasks)
        sites = find_sites(first.objective, first.fitted.first(1).batch, self._differing | self._in_head)
        for group in in_groups(sites, len(self._tasks)):
            by_task = [measure_moments(task.objective, task.fitted, group) for task in self._tasks]
            for site in group:
                moments = [own.pop(0) for own in by_task]
                paths = [path for path in site.paths if not (head and path == head.path)]
                for name, value in solve_site(self._merged, paths, moments, alike, self._weights):
                    self._tensors[name].data = value.to(self._tensors[name])
                if head and head.path in site.paths:
                    head.install(self._merged, moments)

    def closeness(self) -> list[Closeness]:
        found = []
        for number, task in enumerate(self._tasks):
            with self._head.seen_by(number, self._merged) if self._head else nullcontext():
                found.append(task.closeness(self._merged))
        return found

    def finished(self) -> nn.Module:
        stop_sharing(self._merged, keep=[self._tensors[name] for name in self._differing])
        return self._merged.eval()


def _names_in(layer: str | None) -> set[str]:
    return {f"{layer}.{part}".lstrip(".") for part in ("weight", "bias") if layer is not None}


def _weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in kinship.float_tensors(model).items()}


def _check(earlier: Mapping[str, Tensor], models: Sequence[nn.Module], in_head: set[str]) -> None:
    """The tunings must be alike but for their number of classes, and start from the base."""
    first = kinship.float_tensors(models[0])
    for number, model in enumerate(models, 1):
        role, own = f"tuning {number}", kinship.float_tensors(model)
        for name in sorted(first.keys() | own.keys()):
            shapes = [each[name].shape[name in in_head :] if name in each else None for each in (first, own)]
            if shapes[0] != shapes[1]:
                raise LayerkeepError(
                    f"The models do not belong together: tunings 1 and {number} differ in the shape of "
                    f"{name}, or one lacks it. Give tunings of one architecture and one vocabulary."
                )
        body = {name: earlier[name] for name in own if name in earlier and name not in in_head}
        for name, before in body.items():
            if before.shape != own[name].shape and not kinship.has_grown(before, own[name]):
                raise kinship.misfit(role, name, before, own[name])
        if not earlier.keys() & own.keys():
            name = next(iter(own))
            raise kinship.misfit(role, name, None, own[name])
        kinship.require_related(role, body, own)
        kinship.require_same_quantised(f"tunings 1 and {number}", models[0], model)
