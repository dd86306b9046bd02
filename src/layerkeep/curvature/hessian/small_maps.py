"""A convolution on few positions, as one matrix product of the weight with the input's patches.

Deep in a network, on small images or few samples, the weight is larger than all that it is applied to. The
CPU's stock kernels then spend most of their time rearranging the weight, or its gradient.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Picking the patches costs the input's positions over the output's channels, as a share of the product.
_CHANNELS_PER_POSITION = 4


def has_small_maps(input: Tensor, weight: Tensor, strides: Sequence[int]) -> bool:
    """Whether the patches are no larger than the weight, and cheap to pick."""
    positions = input.shape[2:].numel()
    patches = len(input) * positions / math.prod(strides)
    return input.is_cpu and 0 < patches <= len(weight) and _CHANNELS_PER_POSITION * positions <= len(weight)


def by_patches(stock: Callable[[Tensor, Tensor], Tensor], input: Tensor, weight: Tensor) -> Tensor:
    """As `stock(input, weight)`, a convolution without groups or bias."""
    maps, kernels = (
        torch.eye(size.numel(), dtype=input.dtype, device=input.device).view(-1, 1, *size)
        for size in (input.shape[2:], weight.shape[2:])
    )
    meetings = stock(maps, kernels)  # [input position, place in the kernel, *output position]: 1 or 0
    extent, meetings, weight = meetings.shape[2:], meetings.flatten(2), weight.flatten(2)
    is_used = meetings.sum((0, 2)) > 0
    if not is_used.all():  # the kernel's rim meets only padding
        meetings, weight = meetings[:, is_used], weight[:, :, is_used]
    # With the samples last, the patches come out in the order that the product needs.
    picker = meetings.flatten(1).T.expand(input.shape[1], -1, -1)
    patches = picker.bmm(input.flatten(2).permute(1, 2, 0).contiguous())
    output = weight.flatten(1) @ patches.view(weight.shape[1:].numel(), extent.numel() * len(input))
    # Not a view, since the next operator may change it in place.
    return output.view(-1, *extent, len(input)).movedim(-1, 0).clone(memory_format=torch.contiguous_format)
