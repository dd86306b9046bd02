"""A model that Accelerate has offloaded, as `device_map` does, in a form that looks whole.

Accelerate leaves an empty parameter in a weight's place, and makes a new one for each call. In a copy we
put a computed weight there, which can be compared and replaced, and which a backward pass does not hold.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from layerkeep.system.computed import Computed, is_computed, swap
from layerkeep.system.errors import LayerkeepError, explaining
from layerkeep.system.extras import library
from layerkeep.system.on_demand import present, store_of

_LOAD_OTHERWISE = (
    "Check that the model itself runs, or give its folders to the layerkeep command with --device-map."
)


def hooks_of(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """Accelerate's hooks that place weights and inputs, each with its module."""
    for module in model.modules():
        outer = vars(module).get("_hf_hook")
        for hook in getattr(outer, "hooks", [outer]):
            if hasattr(hook, "weights_map"):
                yield module, hook


def is_dispatched(model: nn.Module) -> bool:
    return any(hooks_of(model))


def read_on_demand(model: nn.Module) -> None:
    """For a copy. Its hooks go on moving the inputs, and leave the weights alone."""
    offloaded = [(module, hook) for module, hook in hooks_of(model) if hook.offload]
    for module, hook in offloaded:
        hook.offload, device = False, torch.device(hook.execution_device)
        for name, empty in _held_by(module, hook).items():
            if not empty.is_meta:
                continue
            if type(empty) not in (Tensor, nn.Parameter):
                raise LayerkeepError("A quantised weight is offloaded. Keep the quantised layers in memory.")
            value: Tensor = Computed.like(empty, partial(_read, hook.weights_map, name), device)
            is_parameter = isinstance(empty, nn.Parameter)
            value = value if is_parameter and value.ndim > 1 else value.clone()
            _put(module, name, nn.Parameter(value, empty.requires_grad) if is_parameter else value)
    if not offloaded:
        return
    if lost := [name for name, value in model.named_parameters() if value.is_meta]:
        raise LayerkeepError(f"{lost[0]} is empty, and not among the offloaded weights. {_LOAD_OTHERWISE}")
    _tie_again(model)


def offload_again(model: nn.Module) -> None:
    """Hand the computed weights back to Accelerate, so that the model is one that other libraries know."""
    empties: dict[int, nn.Parameter] = {}
    hooks = [(module, hook, _held_by(module, hook)) for module, hook in hooks_of(model)]
    for module, hook, held in hooks:
        if hook.weights_map is None or not any(map(is_computed, held.values())):
            continue
        hook.offload, hook.offload_buffers, hook.tied_params_names = True, False, set()
        parameters = {name: value for name, value in held.items() if isinstance(value, nn.Parameter)}
        hook.weights_map = _Contents({name: value.detach() for name, value in parameters.items()})
        for name, value in parameters.items():
            empty = nn.Parameter(
                torch.empty(value.shape, dtype=value.dtype, device="meta"), value.requires_grad
            )
            _put(module, name, empties.setdefault(id(value), empty))


def gather_on_cpu(model: nn.Module) -> None:
    """For a copy. Its computed weights stay so."""
    if is_dispatched(model):
        library("accelerate.hooks", "hf").remove_hook_from_module(model, recurse=True)
    vars(model).pop("hf_device_map", None)
    cpu, moved = torch.device("cpu"), {}
    for tensor in (*model.parameters(), *model.buffers()):
        if is_computed(tensor):
            moved[id(tensor)] = Computed.like(tensor, partial(present, tensor.data), cpu)
        else:
            tensor.data = tensor.data.cpu()
    swap(model, moved)


def offloaded_parameters(model: nn.Module) -> set[int]:
    """The ids of those that `offload_again` would take."""
    hooks = ((module, hook) for module, hook in hooks_of(model) if hook.weights_map is not None)
    return {id(value) for module, hook in hooks for value in _held_by(module, hook).values()}


class _Contents(Mapping[str, Tensor]):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        store = store_of(tensor)
        # A copy, as from a file: safetensors refuses to write two names of one storage.
        return (store.make() if isinstance(store, Computed) else tensor).to(tensor.dtype, copy=True)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def _read(offloaded: Mapping[str, Tensor], name: str) -> Tensor:
    with explaining((KeyError, OSError), "Could not read an offloaded weight", _LOAD_OTHERWISE):
        return offloaded[name]


def _held_by(module: nn.Module, hook: Any) -> dict[str, Tensor]:
    options = {"recurse": hook.place_submodules, "remove_duplicate": False}
    return {**dict(module.named_parameters(**options)), **dict(module.named_buffers(**options))}


def _put(module: nn.Module, name: str, value: Tensor) -> None:
    path, _, own = name.rpartition(".")
    setattr(module.get_submodule(path), own, value)


def _tie_again(model: nn.Module) -> None:
    """Offloading unties weights. Transformers still knows which were one."""
    for module in model.modules():
        ties = vars(module).get("all_tied_weights_keys") or {}
        own = dict(module.named_parameters(remove_duplicate=False)) if ties else {}
        for target, source in ties.items():
            is_pair = target in own and source in own and own[target].device == own[source].device
            if is_pair and own[target] is not own[source] and own[target].equal(own[source]):
                _put(module, target, own[source])
