"""`layerkeep.merge`: several tunings of one base as one model."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from layerkeep.adapters.merging import as_wholes, quantised, tied_ends, untie, with_only, without_adapter
from layerkeep.adapters.variants import is_peft
from layerkeep.assessing import inputs, kinship
from layerkeep.calling.batches import Batch
from layerkeep.calling.objective import Forward
from layerkeep.kinds import kind_of
from layerkeep.kinds.classifier import class_names, head_path
from layerkeep.repairing.merge_check import MergeReport, Task, with_held_out
from layerkeep.repairing.merged_head import MergedHead, names_in
from layerkeep.repairing.merged_settings import with_merged_settings
from layerkeep.repairing.merger import Merger
from layerkeep.system.checks import check_count
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.model_copies import sharing_copy

_PAIRS = "Give a list of at least two pairs, as in [(tuned_a, data_a), (tuned_b, data_b)]."


@torch.inference_mode(False)
def merge(
    base: nn.Module,
    tunings: Iterable[tuple[nn.Module | str, Iterable[Batch]]],
    *,
    samples: int = 256,
    seed: int = 0,
    forward: Forward | None = None,
    likelihood: str | None = None,
    report: Callable[[MergeReport], object] | None = print,
    in_place: bool = False,
) -> nn.Module:
    """One model that acts like each tuning on that tuning's inputs, from forward passes alone.

    A solve for each layer and the plain average are both checked on held-out inputs, and the better is kept.
    The result is a whole model, also where the tunings are adapters. If classifiers have different classes,
    it has all of them, in the order in which they first appear. The given models are not changed.

    Args:
        base: The model that all tunings started from. It may be an encoder without their heads.
        tunings: Pairs of a tuned model and batches of its task's inputs, which need no labels. If `base` is a
            PeftModel, a tuning may be the name of one of its adapters.
        samples: How many of each task to fit on. A quarter as many more are drawn for the check.
        seed: For the draw.
        forward: (model, batch) -> outputs, for any other call.
        likelihood: For the check, as in `Keeper.consolidate`. By default "categorical", where that fits.
        report: Is given each task's result, which prints as a table and has `to_dict()`. None keeps quiet.
        in_place: Write the result over the weights of `base`, so that only one model is in memory. Neither
            `base` nor the tunings can be used afterwards.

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
    given = kinship.checked_model("base", base)
    is_quantised = bool(quantised(given))
    base, *models = _as_wholes(given, [model for model, _ in pairs])
    if not all(map(tied_ends, models)):
        for model in models:
            untie(model)
    earlier = kinship.base_tensors(base, models[0])
    path = head_path(models[0]) if kind_of(models[0]).has_classes else None
    _check(earlier, models, names_in(path))
    of_base = earlier.get(f"{path}.weight".lstrip("."))
    head = None if path is None else MergedHead(path, of_base, class_names(base), models)

    merged = with_merged_settings(sharing_copy(models[0]), base, models)
    tasks = [
        Task(*inputs.first_call(model, data, with_held_out(samples), seed, forward, likelihood), forward)
        for model, (_, data) in zip(models, pairs, strict=True)
    ]
    merger = Merger(merged, tasks, None if head is None or head.is_shared else head)
    merger.average()
    of_average = merger.closeness()
    merger.solve()
    result = MergeReport(tasks, {"solve": merger.closeness(), "average": of_average})
    if result.method == "average":
        merger.average()
    if report:
        report(result)
    if in_place:
        kinship.note_written_over(given)
    # Unpacked weights take four times the room, which their device may not have.
    return merger.finished(earlier if in_place else None, on_cpu=is_quantised and not quantised(merged))


def _as_wholes(base: nn.Module, tunings: Sequence[nn.Module | str]) -> list[nn.Module]:
    """The base, and then the tunings."""
    given = {}
    for number, tuning in enumerate(tunings, 1):
        role = f"tuning {number}"
        is_name = isinstance(tuning, str) and is_peft(base)
        given[role] = with_only(base, str(tuning)) if is_name else kinship.checked_model(role, tuning)
    if any(isinstance(tuning, str) for tuning in tunings):
        base = without_adapter(base)
    *models, base = as_wholes(given | {"the base": kinship.checked_base(base, given["tuning 1"])})
    return [base, *models]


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
