"""Copies of a model, on its storage or on their own, that compute with their own weights."""

import copy
from collections.abc import Iterable, Mapping
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from layerkeep.system import offloading
from layerkeep.system.computed import is_computed, is_same_memory
from layerkeep.system.out_of_memory import explaining_memory


def share_weights(one: nn.Module, other: nn.Module) -> bool:
    return bool(set(map(id, one.parameters())) & set(map(id, other.parameters())))


def on_one_storage(one: nn.Module, other: nn.Module) -> bool:
    """Whether their parameters and stored buffers are all the same memory."""
    first, second = (
        [part.data for part in model.state_dict().values() if isinstance(part, Tensor)]
        for model in (one, other)
    )
    return 0 < len(first) == len(second) and all(map(is_same_memory, first, second))


def sharing_copy(model: nn.Module) -> nn.Module:
    """A copy on the same storage. Assigning to `.data` changes only the copy. Writes change both.

    Offloaded weights are computed ones in the copy, which read what Accelerate would.
    """
    memo: dict[int, Any] = {id(buffer): buffer.detach() for buffer in model.buffers()}
    for parameter in model.parameters():
        is_plain = type(parameter) is nn.Parameter or is_computed(parameter)
        memo[id(parameter)] = nn.Parameter(parameter.data, parameter.requires_grad) if is_plain else parameter
    for module in model.modules():
        # bitsandbytes keeps the scales of a layer's weight, or all of it, in these.
        if type(module).__module__.startswith("bitsandbytes"):
            memo |= {id(part): part for part in map(vars(module).get, ("quant_state", "state"))}
        # PEFT keeps the views that it tied two adapters by, which deepcopy refuses.
        if "lora_A" in module._modules and (views := vars(module).get("kwargs", {}).get("tied_adapter")):
            memo[id(views)] = views
    for _, hook in offloading.hooks_of(model):
        memo |= {id(hook.weights_map): hook.weights_map, id(hook.tied_params_map): None}
    own = own_copy(model, memo)
    offloading.read_on_demand(own)
    return own


def own_copy(model: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    """`copy.deepcopy`, which by itself leaves a patched `forward` calling the original, as TRL's does."""
    memo = {} if memo is None else memo
    own = copy.deepcopy(model, memo)
    for attributes in map(vars, own.modules()):
        # Accelerate keeps it here when it adds the trainer's autocast, under which no base runs.
        if plain := attributes.pop("_original_forward", None):
            attributes["forward"] = plain
        attributes.update(
            {name: _rebound(value, memo) for name, value in attributes.items() if callable(value)}
        )
    return own


def _rebound(value: Any, memo: dict[int, Any]) -> Any:
    """With the copies in `memo` in place of the modules and tensors that `value` refers to."""
    if isinstance(value, nn.Module | Tensor):
        return memo.get(id(value), value)
    if isinstance(value, MethodType):
        return MethodType(_rebound(value.__func__, memo), _rebound(value.__self__, memo))
    if isinstance(value, partial):
        keywords = {key: _rebound(each, memo) for key, each in value.keywords.items()}
        bound = partial(
            _rebound(value.func, memo), *(_rebound(each, memo) for each in value.args), **keywords
        )
        vars(bound).update(vars(value))
        return bound
    if not isinstance(value, FunctionType):
        return value
    if id(value) not in memo:
        memo[id(value)] = value  # it may refer to itself
        memo[id(value)] = _rebound_function(value, memo)
    return memo[id(value)]


def _rebound_function(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    def changes(values: Mapping[Any, Any]) -> dict[Any, Any]:
        rebound = {key: _rebound(value, memo) for key, value in values.items()}
        # A method is made anew at each look-up, but equals its like.
        return {
            key: new
            for key, new in rebound.items()
            if (new != values[key] if isinstance(new, MethodType) else new is not values[key])
        }

    cells, defaults = function.__closure__ or (), dict(enumerate(function.__defaults__ or ()))
    enclosed = changes({place: cell.cell_contents for place, cell in enumerate(cells) if cell != CellType()})
    # Following global functions too would lead through whole libraries.
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    of_module = changes(
        {name: each for name, each in named.items() if isinstance(each, nn.Module | MethodType)}
    )
    of_arguments = changes(defaults)
    if not (enclosed or of_module or of_arguments):
        return function
    own = FunctionType(
        function.__code__,
        function.__globals__ | of_module if of_module else function.__globals__,
        function.__name__,
        tuple((defaults | of_arguments).values()),
        tuple(CellType(enclosed[place]) if place in enclosed else cell for place, cell in enumerate(cells)),
    )
    own.__kwdefaults__ = function.__kwdefaults__
    vars(own).update(vars(function))
    return own


def stop_sharing(model: nn.Module, keep: Iterable[Tensor]) -> None:
    """Give a `sharing_copy` storage of its own. The tensors in `keep` already have that."""
    own = set(map(id, keep))
    with explaining_memory("copying the weights", "Pass in_place=True, which needs no copy."):
        for tensor in (*model.parameters(), *model.buffers()):
            if id(tensor) not in own and type(tensor) in (Tensor, nn.Parameter):
                tensor.data = tensor.data.clone()
