"""`layerkeep.merge`: several tunings of one base as one model."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from layerkeep.assessing import adapters, inputs, kinship
from layerkeep.assessing.sharing import sharing_copy, stop_sharing, tied_ends, untie
from layerkeep.calling.batches import Batch
from layerkeep.calling.objective import Forward
from layerkeep.kinds import kind_of
from layerkeep.kinds.classifier import class_names, head_path
from layerkeep.repairing.merged_head import MergedHead
from layerkeep.repairing.moments import find_sites, in_groups, measure_moments
from layerkeep.repairing.solve import solve_site
from layerkeep.system.checks import check_count
from layerkeep.system.errors import LayerkeepError

_PAIRS = "Give a list of at least two pairs, as in [(tuned_a, data_a), (tuned_b, data_b)]."


@torch.inference_mode(False)
def merge(
    base: nn.Module,
    tunings: Iterable[tuple[nn.Module, Iterable[Batch]]],
    *,
    samples: int = 256,
    seed: int = 0,
    forward: Forward | None = None,
) -> nn.Module:
    """One model that acts like each tuning on that tuning's inputs, from forward passes alone.

    The result is a whole model, also where the tunings are adapters. If classifiers have different classes,
    it has all of them, in the order in which they first appear. The given models are not changed.

    Args:
        base: The model that all tunings started from. It may be an encoder without their heads.
        tunings: Pairs of a tuned model and batches of its task's inputs, which need no labels.
        samples: How many to draw of each task.
        seed: For the draw.
        forward: (model, batch) -> outputs, for any other call.

    Examples:
        Two tasks use different inputs of one layer, so the merge can give each what it needs.

        >>> import copy, torch
        >>> base = torch.nn.Linear(2, 1, bias=False)
        >>> base.weight.data = torch.tensor([[9.0, 9.0]])
        >>> one, other = copy.deepcopy(base), copy.deepcopy(base)
        >>> one.weight.data[0, 0], other.weight.data[0, 1] = 10.0, 7.0
        >>> merged = merge(base, [(one, [torch.tensor([[1.0, 0.0]])]), (other, [torch.tensor([[0.0, 1.0]])])])
        >>> merged.weight.data.round(decimals=3)
        tensor([[10.,  7.]])
    """
    check_count("samples", samples)
    pairs = list(tunings) if isinstance(tunings, Iterable) else []
    if len(pairs) < 2 or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise LayerkeepError(f"A merge needs tuned models with their data. {_PAIRS}")
    given = {f"tuning {number}": model for number, (model, _) in enumerate(pairs, 1)}
    models = [adapters.as_whole(role, kinship.checked_model(role, model)) for role, model in given.items()]
    if not all(map(tied_ends, models)):
        models = [untie(sharing_copy(model)) if tied_ends(model) else model for model in models]
    base = adapters.as_whole("the base", kinship.checked_base(base, pairs[0][0]))
    merged = sharing_copy(models[0])
    earlier, weights = kinship.base_tensors(base, merged), [_weights(model) for model in models]
    path = None if kind_of(merged).writes_text else head_path(merged)
    in_head = {f"{path}.{part}".lstrip(".") for part in ("weight", "bias") if path is not None}
    _check(earlier, models, in_head)
    of_base = earlier.get(f"{path}.weight".lstrip("."))
    head = None if path is None else MergedHead(path, of_base, class_names(base), models)
    if head and head.is_shared:
        head, in_head = None, set()

    calls = [
        inputs.first_call(model, data, samples, seed, forward)
        for model, (_, data) in zip(models, pairs, strict=True)
    ]
    differing = {
        name for name, first in weights[0].items() if not all(own[name].equal(first) for own in weights)
    }
    tensors, solved = kinship.float_tensors(merged), set(in_head)
    sites = find_sites(calls[0][0], calls[0][1].first(1).batch, differing | in_head)
    for group in in_groups(sites, len(models)):
        by_model = [measure_moments(objective, sample, group) for objective, sample in calls]
        for site in group:
            moments = [own.pop(0) for own in by_model]
            paths = [each for each in site.paths if not (head and each == head.path)]
            for name, value in solve_site(merged, paths, moments, [1.0] * len(models), weights):
                tensors[name].data = value.to(tensors[name])
                solved.add(name)
            if head and head.path in site.paths:
                head.install(merged, moments)
    for name in differing - solved:
        tensors[name].data = torch.stack([own[name].to(tensors[name]) for own in weights]).mean(0)
    stop_sharing(merged, keep=[tensors[name] for name in differing | solved if name in tensors])
    return merged.eval()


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
