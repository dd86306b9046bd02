"""A convolution whose derivatives compute only what is asked for.

The stock second derivative forms every kernel's gradient, wanted or not. But ⟨g, conv(x, W)⟩ is linear
in each of x, W and g, so every derivative of any order is one of three operations. Here each gets a
graph node of its own, and autograd skips the nodes that lead to no wanted parameter.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from layerkeep.curvature.hessian.small_maps import by_patches, has_small_maps

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_INPUT, _WEIGHT, _OUTPUT = range(3)


class FastConvolutions(TorchFunctionMode):
    """Swaps the convolutions while a graph is recorded, except under a gradient checkpoint.

    A checkpoint replays the stock operators, and takes their saved tensors for ours if the shapes agree.
    It shows only by its hooks; `under_hooks` is for a pass that has its own, and is never differentiated.
    """

    def __init__(self, under_hooks: bool = False) -> None:
        super().__init__()
        self._under_hooks = under_hooks

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _CONVOLUTIONS and torch.is_grad_enabled() and args and type(args[0]) is Tensor:
            result = (
                self._convolution(*args, **kwargs) if self._under_hooks or not may_be_replayed() else None
            )
            if result is not None:
                return result
        return func(*args, **kwargs)

    def _convolution(
        self,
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
        # A pass under hooks counts the bytes of a sample, and the patches do not grow with many samples.
        if groups == 1 and not self._under_hooks and has_small_maps(input, weight, geometry.stride):
            output = by_patches(geometry.convolve, input, weight)
        else:
            output = _differentiable(geometry, _OUTPUT, {_INPUT: input, _WEIGHT: weight})
        return output if bias is None else output.add_(bias.view((-1,) + (1,) * axes))


def may_be_replayed() -> bool:
    """Whether a gradient checkpoint may run the stock operator again, and expect the same saved tensors."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are in use"):
            return False
    except RuntimeError:
        return True


@dataclass(frozen=True)
class _Geometry:
    input_shape: torch.Size
    weight_shape: torch.Size
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    @property
    def _settings(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, False, [0] * len(self.stride), self.groups

    def convolve(self, input: Tensor, weight: Tensor) -> Tensor:
        return torch.convolution(input, weight, None, *self._settings)

    def compute(self, slot: int, known: dict[int, Tensor]) -> Tensor:
        """The output, or the gradient for the input or the weight, from the other two."""
        if slot == _OUTPUT:
            return self.convolve(known[_INPUT], known[_WEIGHT])
        x = known[_INPUT] if slot == _WEIGHT else known[_OUTPUT].new_empty(self.input_shape)
        weight = known[_WEIGHT] if slot == _INPUT else known[_OUTPUT].new_empty(self.weight_shape)
        wanted = [slot == _INPUT, slot == _WEIGHT, False]
        result: Tensor = torch.ops.aten.convolution_backward(
            known[_OUTPUT], x, weight, None, *self._settings, wanted
        )[slot]
        return result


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
