"""A PEFT model as a plain one: with its adapter merged into the weights, or without it."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from layerkeep.adapters.layers import base_of
from layerkeep.adapters.names import before_adapting, plain_name
from layerkeep.adapters.variants import inner_model, is_merged, is_peft
from layerkeep.system.errors import LayerkeepError, explaining
from layerkeep.system.model_copies import own_copy, sharing_copy

# The others move a part of each weight into the adapter, and leave no original to compare with.
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_PACKED_TYPES = (torch.uint8, torch.int8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2)

UNQUANTISED = "Load the base without quantisation, for instance in bfloat16, and put the adapter on that."


def as_whole(role: str, model: Any) -> nn.Module:
    """A copy with the adapter merged into its weights. A model without an adapter stays itself."""
    if not is_peft(model):
        return model  # type: ignore[no-any-return]
    failure = f"The adapter of {role} cannot be merged into its weights"
    remedy = (
        "Give a PeftModel whose adapter only changes weights, as LoRA does and a learned prompt does not."
    )
    if not hasattr(model, "merge_and_unload"):
        raise LayerkeepError(f"{failure}. {remedy}")
    if under := [name for name in quantised(model) if before_adapting(name) != name]:
        raise LayerkeepError(
            f"{failure}: {plain_name(under[0])} is quantised, and would round it. {UNQUANTISED}"
        )
    own: Any = own_copy(model)
    ends = tied_ends(inner_model(own))
    if any(base_of(end) is not end for end in ends):  # merging into one would change the other too
        untie(inner_model(own))
    with warnings.catch_warnings(), explaining((RuntimeError, ValueError), failure, remedy):
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        whole: nn.Module = own.merge_and_unload()
    vars(whole).pop("peft_config", None)
    for parameter in whole.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    return whole


def without_adapter(model: Any) -> nn.Module:
    """The model that an adapter was put into, on the same storage."""
    is_intact = all(
        getattr(config, "bias", "none") == "none"
        and str(getattr(config, "init_lora_weights", True)).lower() in _STARTS_THAT_KEEP_THE_BASE
        for config in model.peft_config.values()
    )
    if not is_intact or is_merged(model):
        raise LayerkeepError(
            "PEFT has changed the weights of the model that is given as the base. Load the base again."
        )
    own = sharing_copy(inner_model(model))
    for parent in own.modules():
        for name, child in list(parent.named_children()):
            setattr(parent, name, getattr(base_of(child), "original_module", base_of(child)))
    vars(own).pop("peft_config", None)
    return own


def quantised(model: nn.Module) -> dict[str, Tensor]:
    """The weight matrices that are packed, so that no arithmetic applies to them."""
    return {
        name: tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor)
        and tensor.ndim > 1
        and (tensor.dtype in _PACKED_TYPES or type(tensor) not in (Tensor, nn.Parameter))
    }


def tied_ends(model: Any) -> list[Any]:
    """The embedding and the output layer, each perhaps inside an adapter, or nothing if they are not tied."""
    if (output := getattr(model, "get_output_embeddings", lambda: None)()) is None:
        return []
    ends = [model.get_input_embeddings(), output]
    return ends if len({id(base_of(end).weight) for end in ends}) == 1 else []


def untie(model: Any) -> Any:
    """Give the output layer a weight of its own."""
    for layer in map(base_of, tied_ends(model)[1:]):
        layer.weight = nn.Parameter(layer.weight.data.clone(), layer.weight.requires_grad)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model
