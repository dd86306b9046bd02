"""A PEFT model as a plain one: with its adapter merged into the weights, or without it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from layerkeep.adapters import four_bits
from layerkeep.adapters.layers import base_of
from layerkeep.adapters.names import before_adapting, plain_name
from layerkeep.adapters.variants import UNMERGE, inner_model, is_merged, is_peft, is_wrapped
from layerkeep.system.computed import Computed, swap
from layerkeep.system.errors import LayerkeepError, explaining, unknown_choice
from layerkeep.system.heap import release_freed_memory
from layerkeep.system.model_copies import sharing_copy
from layerkeep.system.on_demand import OnDemand

# The others move a part of each weight into the adapter, and leave no original to compare with.
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_PACKED_TYPES = (torch.uint8, torch.int8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2)

UNQUANTISED = "Load the base without quantisation, for instance in bfloat16, and put the adapter on that."


def as_wholes(models: Mapping[str, nn.Module]) -> list[nn.Module]:
    """Copies on the same storage, with any adapter merged. `models` are keyed by what an error calls them.

    A merged weight is computed at each use, so a copy takes no memory. If an adapter sits on weights in
    4 bits, all the copies compute those in full precision too.
    """
    wholes = [as_whole(role, model) for role, model in models.items()]
    if any(map(_adapted_and_quantised, models.values())):
        for whole in wholes:
            four_bits.unpack(whole)
    return wholes


def as_whole(role: str, model: Any) -> nn.Module:
    if not is_peft(model):
        return sharing_copy(model)
    failure = f"The adapter of {role} cannot be merged into its weights"
    remedy = (
        "Give a PeftModel whose adapter only changes weights, as LoRA does and a learned prompt does not."
    )
    if not hasattr(model, "merge_and_unload"):
        raise LayerkeepError(f"{failure}. {remedy}")
    whole: Any = sharing_copy(inner_model(model))
    if _adapted_and_quantised(whole):
        four_bits.unpack(whole)
    if under := _adapted_and_quantised(whole):
        raise LayerkeepError(
            f"{failure}: {plain_name(under[0])} is quantised, and would round it. {UNQUANTISED}"
        )
    with explaining((RuntimeError, ValueError), failure, remedy):
        _merge_children(whole)
    vars(whole).pop("peft_config", None)
    if _output_layer(whole) is not None and not tied_ends(whole):
        _note_untied(whole)
    for parameter in whole.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    return whole  # type: ignore[no-any-return]


def _adapted_and_quantised(model: nn.Module) -> list[str]:
    return [name for name in quantised(model) if before_adapting(name) != name]


def _merge_children(parent: nn.Module) -> None:
    for name, child in list(parent.named_children()):
        if "modules_to_save" in child._modules:
            setattr(parent, name, acting := _unloaded(child))
            _merge_children(acting)  # another adapter may sit inside it
        elif child._modules.keys() & {"base_layer", "token_adapter"}:
            setattr(parent, name, _merged_at_each_use(child))
        else:
            _merge_children(child)


def _merged_at_each_use(adapted: nn.Module) -> nn.Module:
    """It is merged once now too, for its biases and for any error."""
    layer = _merged(adapted)
    for name, value in list(layer.named_parameters()):
        if value.ndim > 1:
            swap(layer, {id(value): Computed.like(value, partial(_merged_weight, adapted, name))})
            release_freed_memory(value)
    return layer


def _merged(adapted: nn.Module) -> nn.Module:
    """The plain layer. PEFT merges in place, so it is given a copy."""
    own = sharing_copy(adapted)
    swap(own, {id(value): value.detach().clone() for value in own.parameters()})
    return _unloaded(own)


def _merged_weight(adapted: Any, name: str) -> Tensor:
    """`adapted` is a copy's. An ordinary LoRA layer merges where it stands, since copying takes longer."""
    is_lora = "lora_A" in adapted._modules
    if not is_lora or _unloads_itself(adapted) or adapted.merged or any(adapted.base_layer.children()):
        return _merged(adapted).get_parameter(name).data
    own = adapted.get_base_layer()._parameters
    under = dict(own)
    own |= {key: nn.Parameter(value.data.clone(), False) for key, value in under.items() if value is not None}
    try:
        adapted.merge()
        return own[name].data  # type: ignore[no-any-return]
    finally:
        own |= under
        adapted.merged_adapters.clear()


def _unloads_itself(adapted: nn.Module) -> bool:
    return hasattr(type(adapted), "unload_and_optionally_merge_module")


def _unloaded(adapted: Any) -> nn.Module:
    """What `merge_and_unload` does to one layer."""
    if _unloads_itself(adapted):
        layer = adapted.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    else:
        if not adapted.merged:
            adapted.merge()
        layer = adapted.get_base_layer()
    # A layer's fused parameters are adapted one inside the other.
    return _unloaded(layer) if "base_layer" in layer._modules else layer


def keeps_the_base(start: object) -> bool:
    """Whether an adapter with this `init_lora_weights` leaves the weights under it as they are."""
    return str(start).lower() in _STARTS_THAT_KEEP_THE_BASE


def with_only(model: Any, adapter: str) -> nn.Module:
    """A copy on the same storage, in which only that adapter acts."""
    if is_wrapped(model):
        raise LayerkeepError(
            f"The adapter {adapter!r} is given by name, so give the PeftModel as the base, and not the model "
            "inside it."
        )
    if is_merged(model):  # PEFT would unmerge it, in the shared weights
        raise LayerkeepError(UNMERGE)
    if adapter not in model.peft_config:
        raise unknown_choice("adapter", adapter, model.peft_config)
    own: Any = sharing_copy(model)
    own.set_adapter(adapter)
    return own  # type: ignore[no-any-return]


def without_adapter(model: Any) -> nn.Module:
    """The model that an adapter was put into, on the same storage."""
    is_intact = all(
        getattr(config, "bias", "none") == "none"
        and keeps_the_base(getattr(config, "init_lora_weights", True))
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
        and (tensor.dtype in _PACKED_TYPES or type(tensor) not in (Tensor, nn.Parameter, OnDemand))
    }


def tied_ends(model: Any) -> list[Any]:
    """The embedding and the output layer, each perhaps inside an adapter, or nothing if they are not tied."""
    if (output := _output_layer(model)) is None:
        return []
    ends = [model.get_input_embeddings(), output]
    return ends if len({id(base_of(end).weight) for end in ends}) == 1 else []


def untie(model: Any) -> None:
    """Give the output layer a parameter of its own, on the same storage."""
    for layer in map(base_of, tied_ends(model)[1:]):
        layer.weight = nn.Parameter(layer.weight.data, layer.weight.requires_grad)
        _note_untied(model)


def _output_layer(model: Any) -> Any:
    return getattr(model, "get_output_embeddings", lambda: None)()


def _note_untied(model: Any) -> None:
    for config in (model.config, model.config.get_text_config()):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False
