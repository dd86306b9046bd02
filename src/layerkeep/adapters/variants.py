"""Which adapters a model has, and what each of their tensors does."""

from typing import Any

import torch
from torch import Tensor, nn

from layerkeep.adapters import four_bits
from layerkeep.adapters.layers import is_readable
from layerkeep.adapters.names import (
    is_adapter_part,
    is_copy,
    is_down_factor,
    is_lora,
    is_magnitude,
    layer_and_adapter,
)
from layerkeep.system.computed import is_computed
from layerkeep.system.errors import LayerkeepError

USE_WHOLE = "Merge the adapter with merge_and_unload(), and give the whole model."
UNMERGE = "The adapter is merged into its base weights. Call unmerge_adapter() first."


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer that keeps its weight as inputs × outputs."""
    return type(layer).__name__ == "Conv1D"


def is_peft(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def inner_model(model: Any) -> Any:
    """The model inside a PeftModel. Any other is its own."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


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
    if four_bits.is_packed(frozen):
        weight = four_bits.unpacked(frozen.weight)
    elif is_readable(frozen.weight) or is_computed(frozen.weight):
        weight = frozen.weight.data
    else:
        raise LayerkeepError(
            f"DoRA's magnitudes need the weight under {name}, which is quantised. Load the base in bfloat16 "
            "or in the 4 bits of bitsandbytes, and put the adapter on that."
        )
    by_output = weight.T if is_transposed(frozen) or isinstance(frozen, nn.Embedding) else weight.flatten(1)
    lengths: Tensor = by_output.to(value).norm(dim=1)
    return lengths.view_as(value)


def obstacle(model: nn.Module) -> str | None:
    """Why the model's adapter is not LoRA or DoRA, which are the kinds that the solve can take apart."""
    for config in getattr(model, "peft_config", {}).values():
        if config.peft_type != "LORA":
            return f"The adapter is {config.peft_type.value}, and not LoRA."
        if getattr(config, "target_modules_to_tie", None):
            return (
                "The adapter's factors are tied between the embedding and the output layer. First untie "
                "the weights of those two layers, or PEFT would add the update twice."
            )
    for name, _ in model.named_parameters() if is_peft(model) else ():
        if (is_lora(name) and not is_adapter_part(name)) or "trainable_tokens" in name:
            return f"The adapter is more than LoRA: it has {name}."
    return None


def adds_products(model: nn.Module) -> bool:
    """Whether each adapted layer only adds B·A to its weight. Activated LoRA does so after its invocation."""
    configs = getattr(model, "peft_config", {}).values()
    if any(getattr(config, "alora_invocation_tokens", None) for config in configs):
        return True
    variants = (
        getattr(part, "lora_variant", None) or hasattr(part, "parameter_name") for part in model.modules()
    )
    return not obstacle(model) and not any(variants)


def receiver_of_inputs(model: nn.Module, path: str) -> nn.Module:
    """The layer itself. DoRA also calls its A on an identity matrix, so for that it is the adapted layer."""
    adapted = model.get_submodule(path.rpartition(".lora_A.")[0])
    return adapted if getattr(adapted, "lora_magnitude_vector", None) else model.get_submodule(path)


def virtual_tokens(model: nn.Module) -> int:
    """The length of the learned prompt that goes before the tokens."""
    for module in model.modules():
        if hasattr(type(module), "active_peft_config"):
            return getattr(module.active_peft_config, "num_virtual_tokens", 0) or 0
    return 0
