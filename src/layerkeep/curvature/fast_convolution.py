"""A convolution whose derivatives compute only what is asked for.

The stock second derivative forms every kernel's gradient, wanted or not. But ⟨g, conv(x, W)⟩ is
linear in each of x, W and g, so all derivatives of any order are one of three kernels. Each gets a
graph node of its own, and autograd skips the nodes that lead to no wanted parameter.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

_INPUT, _WEIGHT, _OUTPUT = range(3)


@dataclass(frozen=True)
class _Geometry:
    input_shape: torch.Size
    weight_shape: torch.Size
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def compute(self, slot: int, known: dict[int, Tensor]) -> Tensor:
        """The output, or the gradient for the input or the weight, from the other two."""
        settings = (self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups)
        if slot == _OUTPUT:
            return torch.convolution(known[_INPUT], known[_WEIGHT], None, *settings)
        if slot == _WEIGHT and self._has_few_positions(known[_OUTPUT]):
            return self._weight_gradient_by_patches(known[_INPUT], known[_OUTPUT])
        x = known[_INPUT] if slot == _WEIGHT else known[_OUTPUT].new_empty(self.input_shape)
        weight = known[_WEIGHT] if slot == _INPUT else known[_OUTPUT].new_empty(self.weight_shape)
        wanted = [slot == _INPUT, slot == _WEIGHT, False]
        result: Tensor = torch.ops.aten.convolution_backward(
            known[_OUTPUT], x, weight, None, *settings, wanted
        )[slot]
        return result

    def _has_few_positions(self, gradient: Tensor) -> bool:
        """Then the CPU kernel spends most of its time rearranging its result."""
        is_plain = gradient.is_cpu and gradient.ndim == 4 and self.groups == 1
        return is_plain and gradient[:, 0].numel() <= gradient.shape[1]

    def _weight_gradient_by_patches(self, x: Tensor, gradient: Tensor) -> Tensor:
        padded = F.pad(x, [self.padding[-1]] * 2 + [self.padding[0]] * 2)
        for axis, size in enumerate(self.weight_shape[2:]):
            padded = padded.unfold(2 + axis, self.dilation[axis] * (size - 1) + 1, self.stride[axis])
        patches = padded[..., :: self.dilation[0], :: self.dilation[1]]
        product: Tensor = torch.tensordot(gradient, patches, dims=([0, 2, 3], [0, 2, 3]))
        return product


def _differentiable(geometry: _Geometry, slot: int, known: dict[int, Tensor]) -> Tensor:
    with torch.no_grad():
        value = geometry.compute(slot, known)
    if not torch.is_grad_enabled():
        return value

    def branch(operand: int, other: int) -> Tensor:
        def pull_back(gradient: Tensor, held: Tensor) -> Tensor:
            return _differentiable(geometry, operand, {slot: gradient, other: held})

        # In a tuple, the other operand is no edge of this node.
        placeholder: Tensor = _Branch.apply(known[operand], (known[other],), pull_back, value.shape)
        return placeholder

    first, second = known
    result: Tensor = _Join.apply((value,), branch(first, second), branch(second, first))
    return result


class _Branch(Function):
    """Stands in the graph for one operand's share of a result."""

    @staticmethod
    def forward(
        ctx: Any,
        operand: Tensor,
        other: tuple[Tensor],
        pull_back: Callable[[Tensor, Tensor], Tensor],
        shape: torch.Size,
    ) -> Tensor:
        ctx.save_for_backward(*other)
        ctx.pull_back = pull_back
        return operand.new_empty(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.pull_back(gradient, *ctx.saved_tensors), None, None, None


class _Join(Function):
    @staticmethod
    def forward(ctx: Any, value: tuple[Tensor], first: Tensor, second: Tensor) -> Tensor:
        return value[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor]:
        return None, gradient, gradient


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor | None:
    """As `conv1d`, `conv2d` and `conv3d`; None for padding by name and for unbatched input."""
    if isinstance(padding, str) or input.ndim != weight.ndim:
        return None
    axes = weight.ndim - 2

    def by_axis(setting: int | Sequence[int]) -> list[int]:
        return [setting] * axes if isinstance(setting, int) else list(setting) * (axes // len(setting))

    geometry = _Geometry(
        input.shape, weight.shape, by_axis(stride), by_axis(padding), by_axis(dilation), groups
    )
    output = _differentiable(geometry, _OUTPUT, {_INPUT: input, _WEIGHT: weight})
    return output if bias is None else output.add_(bias.view((-1,) + (1,) * axes))
