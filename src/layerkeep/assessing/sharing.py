"""Weights that are shared: between a model and its copy, and between an embedding and an output layer."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn


def share_weights(one: nn.Module, other: nn.Module) -> bool:
    return bool(set(map(id, one.parameters())) & set(map(id, other.parameters())))


def sharing_copy(model: nn.Module) -> nn.Module:
    """A copy on the same storage. Assigning to `.data` changes only the copy. Writes change both."""
    memo: dict[int, Any] = {id(buffer): buffer.detach() for buffer in model.buffers()}
    for parameter in model.parameters():
        is_plain = type(parameter) is nn.Parameter
        memo[id(parameter)] = nn.Parameter(parameter.data, parameter.requires_grad) if is_plain else parameter
    return copy.deepcopy(model, memo)


def stop_sharing(model: nn.Module, keep: Iterable[Tensor]) -> None:
    """Give a `sharing_copy` storage of its own. The tensors in `keep` already have that."""
    own = set(map(id, keep))
    for tensor in (*model.parameters(), *model.buffers()):
        if id(tensor) not in own and type(tensor) in (Tensor, nn.Parameter):
            tensor.data = tensor.data.clone()


def tied_ends(model: Any) -> list[Any]:
    """The two layers, each perhaps inside an adapter, or nothing if they are not tied."""
    if (output := getattr(model, "get_output_embeddings", lambda: None)()) is None:
        return []
    ends = [model.get_input_embeddings(), output]
    return ends if len({id(getattr(end, "base_layer", end).weight) for end in ends}) == 1 else []


def untie(model: Any) -> Any:
    """Give the output layer a weight of its own."""
    for end in tied_ends(model)[1:]:
        layer = getattr(end, "base_layer", end)
        layer.weight = nn.Parameter(layer.weight.data.clone(), layer.weight.requires_grad)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model
