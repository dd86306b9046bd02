"""The second moments of what goes into a model's layers, from forward passes alone."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layerkeep.adapters.variants import is_transposed, receiver_of_inputs
from layerkeep.calling.batches import Batch
from layerkeep.calling.measuring import measuring
from layerkeep.calling.objective import Objective
from layerkeep.calling.prediction import working_dtype
from layerkeep.calling.sampling import Sample

MOST_BYTES = 2**30
"""For all the moments that are held at a time. A single layer may pass it."""
_PATCHES_AN_IMAGE = 32


@dataclass
class Site:
    """Layers that read one input, as attention's query, key and value do."""

    paths: list[str]
    width: int
    is_table: bool
    calls: int = 0
    """Of the first layer, in one forward pass."""

    @property
    def size(self) -> int:
        return 4 * (self.width if self.is_table else (self.width + 1) ** 2)


class _Enough(Exception):
    """Ends a forward pass after the last layer that is wanted."""


def find_sites(objective: Objective, batch: Batch, names: Collection[str]) -> list[Site]:
    """The linear layers, convolutions and embeddings that run and whose weight is in `names`, in order."""
    model = objective.model
    name_of = {id(value): name for name, value in model.named_parameters()}
    layers: dict[str, tuple[str, nn.Module]] = {}
    for path, layer in model.named_modules():
        name = name_of.get(id(layer.weight), "") if _width(layer) else ""
        # A table that is tied to the output layer is solved as that layer, which every token feels.
        if name in names and (name not in layers or isinstance(layers[name][1], nn.Embedding)):
            layers[name] = path, layer
    sites: list[Site] = []
    inputs_of: dict[str, list[Tensor]] = {}

    def note(path: str, _layer: nn.Module, inputs: Tensor) -> None:
        inputs_of.setdefault(path, []).append(inputs)

    with measuring(model):
        _run(objective, batch, {path: note for path, _ in layers.values()})
    by_input: dict[object, Site] = {}
    for path, inputs in inputs_of.items():
        layer = model.get_submodule(path)
        is_table = isinstance(layer, nn.Embedding)
        key = path if is_table or isinstance(layer, nn.Conv2d) else tuple(map(id, inputs))
        if key not in by_input:
            by_input[key] = Site([], _width(layer), is_table, len(inputs))
            sites.append(by_input[key])
        by_input[key].paths.append(path)
    return sites


def in_groups(sites: Sequence[Site], copies: int) -> Iterator[list[Site]]:
    """As many sites at a time as fit, if each has that many moments."""
    group: list[Site] = []
    for site in sites:
        if group and copies * sum(member.size for member in (*group, site)) > MOST_BYTES:
            yield group
            group = []
        group.append(site)
    if group:
        yield group


def measure_moments(objective: Objective, sample: Sample, sites: Sequence[Site]) -> list[Tensor]:
    """For each site the mean of x xᵀ, where x ends in a 1 for the bias. For a table, each token's count."""
    by_path = {site.paths[0]: site for site in sites}
    totals = {path: _zeros(site, objective.model.get_submodule(path)) for path, site in by_path.items()}
    remaining: dict[str, int] = {}

    def add(mask: Any, path: str, layer: nn.Module, inputs: Tensor) -> None:
        total = totals[path]
        if isinstance(mask, Tensor) and inputs.shape[: mask.ndim] == mask.shape:
            is_sequence = inputs.ndim == mask.ndim + (not by_path[path].is_table)
            inputs = inputs[mask.to(inputs.device).bool()] if is_sequence else inputs
        if by_path[path].is_table:
            total += inputs.to(total.device).flatten().bincount(minlength=len(total))
        else:
            rows = F.pad(_rows(layer, inputs.to(total)), (0, 1), value=1)
            total.addmm_(rows.T, rows)
        remaining[path] -= 1
        if all(count == 0 for count in remaining.values()):
            raise _Enough

    with measuring(objective.model):
        # A pass ends before the outputs, so their size is no limit here.
        for chunk in replace(sample, most_elements=None):
            remaining |= {path: site.calls for path, site in by_path.items()}
            mask = chunk.batch.get("attention_mask") if isinstance(chunk.batch, Mapping) else None
            _run(objective, chunk.batch, dict.fromkeys(by_path, partial(add, mask)))
    return [total if total.ndim == 1 else total.div_(total[-1, -1].clamp(min=1)) for total in totals.values()]


def _run(
    objective: Objective, batch: Batch, hooks: Mapping[str, Callable[[str, nn.Module, Tensor], None]]
) -> None:
    model = objective.model

    def call(path: str, _hooked: nn.Module, args: Any, kwargs: Any) -> None:
        hooks[path](path, model.get_submodule(path), (*args, *kwargs.values())[0])

    with ExitStack() as stack, torch.no_grad(), suppress(_Enough):
        for path in hooks:
            layer = receiver_of_inputs(model, path)
            stack.enter_context(layer.register_forward_pre_hook(partial(call, path), with_kwargs=True))
        objective.predict(batch)


def _width(layer: Any) -> int:
    """How many inputs an output reads, or 0 for a layer that the solve does not know."""
    if type(layer).forward is nn.Embedding.forward or type(layer).__name__.endswith("WordEmbedding"):
        return len(layer.weight)
    if is_transposed(layer):
        return len(layer.weight)
    is_plain_convolution = isinstance(layer, nn.Conv2d) and layer.groups == 1
    if isinstance(layer, nn.Linear) or (is_plain_convolution and not isinstance(layer.padding, str)):
        return int(layer.weight[0].numel())
    return 0


def _zeros(site: Site, layer: Any) -> Tensor:
    shape = (site.width,) if site.is_table else (site.width + 1, site.width + 1)
    return torch.zeros(shape, dtype=working_dtype(layer.weight.dtype), device=layer.weight.device)


def _rows(layer: Any, inputs: Tensor) -> Tensor:
    if isinstance(layer, nn.Conv2d):
        inputs = F.unfold(inputs, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT  # type: ignore[arg-type]
        if (count := inputs.shape[1]) > _PATCHES_AN_IMAGE:
            # Steps of the golden ratio spread over the image, whatever its width.
            inputs = inputs[:, [int(step * 0.6180339887 % 1 * count) for step in range(_PATCHES_AN_IMAGE)]]
    return inputs.reshape(-1, inputs.shape[-1])
