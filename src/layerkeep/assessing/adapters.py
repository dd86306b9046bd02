"""PEFT's adapters: which kinds can be taken apart, and merging the others."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from layerkeep.adapters.names import (
    is_adapter_part,
    is_copy,
    is_down_factor,
    is_lora,
    is_magnitude,
    layer_and_adapter,
)
from layerkeep.assessing.sharing import sharing_copy, tied_ends, untie
from layerkeep.system.errors import LayerkeepError

_MOVING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")

USE_WHOLE = "Merge the adapter with merge_and_unload(), and give the whole model."


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer that keeps its weight as inputs × outputs."""
    return type(layer).__name__ == "Conv1D"


def is_peft(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def is_wrapped(model: nn.Module) -> bool:
    """Whether this is the model inside a PeftModel, and not one that was meant to have an adapter."""
    return not hasattr(model, "get_base_model") and not getattr(model, "_hf_peft_config_loaded", False)


def is_merged(model: nn.Module) -> bool:
    return any(getattr(module, "merged_adapters", None) for module in model.modules())


def owner_of(model: nn.Module, name: str) -> tuple[Any, str]:
    """The adapted layer that holds this tensor, and the name of the adapter."""
    layer, adapter = layer_and_adapter(name)
    return model.get_submodule(layer), adapter


def is_idle(model: nn.Module, name: str) -> bool:
    """Whether the tensor belongs to an adapter that is loaded, but not in use."""
    if not is_adapter_part(name) and not is_copy(name):
        return False
    layer, adapter = owner_of(model, name)
    return bool(layer.disable_adapters) or adapter not in layer.active_adapters


def without_effect(model: nn.Module, name: str, value: Tensor) -> Tensor:
    """The value at which the adapted layer acts as the base's: B is 0, and DoRA's magnitudes are W's."""
    if not is_magnitude(name):
        return value if is_down_factor(name) else torch.zeros_like(value)
    frozen = owner_of(model, name)[0].get_base_layer()
    weight = frozen.weight.data
    by_output = weight.T if is_transposed(frozen) or isinstance(frozen, nn.Embedding) else weight.flatten(1)
    lengths: Tensor = by_output.to(value).norm(dim=1)
    return lengths.view_as(value)


def obstacle(model: nn.Module) -> str | None:
    """Why the model's adapter is not LoRA or DoRA, which are the kinds that the solve can take apart."""
    for config in getattr(model, "peft_config", {}).values():
        if config.peft_type != "LORA":
            return f"The adapter is {config.peft_type.value}, and not LoRA."
    if start := _moving_start(model):
        return f"The adapter's initialisation ({start}) changed the weights under it."
    for name, _ in model.named_parameters() if is_peft(model) else ():
        if (is_lora(name) and not is_adapter_part(name)) or "trainable_tokens" in name:
            return f"The adapter is more than LoRA: it has {name}."
    return None


def as_whole(role: str, model: Any) -> nn.Module:
    """A copy with the adapter merged into its weights. A model without an adapter stays itself."""
    if not is_peft(model):
        return model  # type: ignore[no-any-return]
    if not hasattr(model, "merge_and_unload"):
        raise LayerkeepError(
            f"The adapter of {role} cannot be merged into its weights. Give a PeftModel whose adapter "
            "changes weights, as LoRA does and a learned prompt does not."
        )
    own = copy.deepcopy(model)
    ends = tied_ends(own.get_base_model())
    if any(hasattr(end, "base_layer") for end in ends):  # merging into one would change the other too
        untie(own.get_base_model())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")
        whole: nn.Module = own.merge_and_unload()
    vars(whole).pop("peft_config", None)
    return whole.requires_grad_()


def without_adapter(model: Any) -> nn.Module:
    """The model that an adapter was put into, on the same storage."""
    trains_biases = any(getattr(own, "bias", "none") != "none" for own in model.peft_config.values())
    if trains_biases or _moving_start(model) or is_merged(model):
        raise LayerkeepError(
            "PEFT has changed the weights of the model that is given as the base. Load the base again."
        )
    own = sharing_copy(model.get_base_model() if hasattr(model, "get_base_model") else model)
    for parent in own.modules():
        for name, child in list(parent.named_children()):
            inner = child.get_base_layer() if hasattr(child, "get_base_layer") else child  # type: ignore[operator]
            setattr(parent, name, getattr(inner, "original_module", inner))
    vars(own).pop("peft_config", None)
    return own


def _moving_start(model: nn.Module) -> str | None:
    starts = (
        str(getattr(own, "init_lora_weights", "")) for own in getattr(model, "peft_config", {}).values()
    )
    return next((start for start in starts if start.startswith(_MOVING_STARTS)), None)
