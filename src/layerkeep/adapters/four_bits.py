"""Layers that bitsandbytes holds in 4 bits, as under QLoRA, read as plain ones."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from layerkeep.system.computed import Computed


def is_packed(layer: nn.Module) -> bool:
    return type(layer._parameters.get("weight")).__name__ == "Params4bit" and isinstance(layer, nn.Linear)


def unpacked(weight: Any) -> Tensor:
    content: Tensor = sys.modules["bitsandbytes"].functional.dequantize_4bit(weight.data, weight.quant_state)
    return content


def unpack(model: Any) -> None:
    """In a copy, put linear layers in the packed ones' places. Their weights are unpacked at each use."""
    places = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if is_packed(child) and (name != "base_layer" or type(parent).__module__ == "peft.tuners.lora.bnb")
    ]
    if not places:
        return
    # That of the rest of the model, which may have been widened for training.
    dtype = next(value.dtype for value in model.parameters() if value.is_floating_point())
    for parent, name, child in places:
        setattr(parent, name, _plain(child, dtype))
        if name == "base_layer":  # or LoRA would pack the weight again as it merges
            parent.__class__ = sys.modules["peft.tuners.lora.layer"].Linear
    for module in model.modules():
        if quantizer := vars(module).get("hf_quantizer"):
            quantizer.remove_quantization_config(module)
        vars(module).pop("is_loaded_in_4bit", None)


def _plain(packed: Any, dtype: torch.dtype) -> nn.Linear:
    layer = nn.Linear(packed.in_features, packed.out_features, bias=False, device="meta", dtype=dtype)
    weight = Computed.like(layer.weight, partial(unpacked, packed.weight), packed.weight.device)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if packed.bias is not None:
        layer.bias = nn.Parameter(packed.bias.data.to(dtype), packed.bias.requires_grad)
    return layer
