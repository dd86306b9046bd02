"""Finding the LoRA adapters and the copied modules that PEFT has put into a model."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layerkeep.system.sharding.shards import as_whole, layout_of


class LoraPair(NamedTuple):
    """It adds scale · up · down to a layer's weight. PEFT calls the two factors B and A."""

    up: Tensor
    down: Tensor
    scale: float


def lora_pairs(layer: Any) -> list[LoraPair]:
    """The adapters that act beside the layer's weight at present: none if they are merged or turned off."""
    if (
        not isinstance(getattr(layer, "lora_A", None), nn.ModuleDict)
        or layer.merged
        or layer.disable_adapters
    ):
        return []
    return [
        LoraPair(layer.lora_B[name].weight, layer.lora_A[name].weight, float(layer.scaling[name]))
        for name in layer.active_adapters
        if name in layer.lora_A
        and _are_matrices(layer.lora_A[name], layer.lora_B[name])
        and _acts_on_inputs(layer)
    ]


def copied_parameters(modules: Iterable[Any]) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """For PEFT's `modules_to_save`: each parameter that acts at present, with the same one of every copy."""
    for module in modules:
        copies = vars(module)["_modules"].get("modules_to_save")
        if not isinstance(copies, nn.ModuleDict):
            continue
        active = (
            [] if module.disable_adapters else [name for name in module.active_adapters if name in copies]
        )
        acting = copies[active[0]] if active else module.original_module
        versions = [dict(copy.named_parameters()) for copy in (module.original_module, *copies.values())]
        for key, parameter in acting.named_parameters():
            yield parameter, [version[key] for version in versions if key in version]


def base_of(layer: Any) -> Any:
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


@torch.no_grad()
def base_times(layer: nn.Module, vectors: Tensor) -> Tensor:
    """W · vectors for the weight W under the adapters, however it is stored."""
    base = base_of(layer)
    weight = getattr(base, "weight", None)
    if isinstance(weight, Tensor) and is_readable(weight):
        weight = as_whole(weight)
        # GPT-2's Conv1D is a linear layer that keeps its weight transposed.
        return (weight if isinstance(base, nn.Linear) else weight.T).to(vectors) @ vectors
    # Only the layer itself can read a quantised weight. The row of zeros gives its bias.
    inputs = nn.functional.pad(vectors.T, (0, 0, 0, 1))
    inputs = inputs.to(getattr(base, "compute_dtype", None) or _input_dtype(weight, vectors))
    outputs: Tensor = base(inputs.requires_grad_())  # or bitsandbytes may repack the weight for inference
    return (outputs[:-1].to(vectors) - outputs[-1].to(vectors)).T


def is_readable(weight: Tensor) -> bool:
    """Not quantised, offloaded or empty."""
    is_plain = type(weight) is nn.Parameter or layout_of(weight) is not None
    is_float = weight.is_floating_point() and weight.dtype.itemsize > 1
    return (
        is_plain and is_float and weight.layout == torch.strided and not weight.is_meta and weight.numel() > 0
    )


def _input_dtype(weight: Any, like: Tensor) -> torch.dtype:
    is_float = isinstance(weight, Tensor) and weight.is_floating_point() and weight.dtype.itemsize > 1
    return weight.dtype if is_float else like.dtype


def _are_matrices(*factors: nn.Module) -> bool:
    """A convolution's are kernels, and a block-diagonal adapter keeps only its blocks."""
    return all(isinstance(factor, nn.Linear) for factor in factors)


def _acts_on_inputs(layer: nn.Module) -> bool:
    """PEFT also adapts whole attention modules and bare parameters, whose inputs are not the weight's."""
    return not isinstance(base_of(layer), nn.MultiheadAttention) and not hasattr(layer, "parameter_name")
