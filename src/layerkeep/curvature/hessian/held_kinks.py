"""Keeping a network on one smooth piece of its function, while its weights move a little.

Even a tiny step takes some of a large network's units across a kink. Their jumps would drown the change
of the gradient, which is what a Hessian product is checked against.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from layerkeep.curvature.hessian.fast_convolution import may_be_replayed


class HeldKinks(TorchFunctionMode):
    """The first pass notes what each ReLU and max pooling lets through. Later passes choose the same."""

    def __init__(self) -> None:
        super().__init__()
        self._choices: list[tuple[tuple[object, torch.Size], Tensor]] = []
        self._to_repeat: Iterator[tuple[tuple[object, torch.Size], Tensor]] | None = None

    def __enter__(self) -> Self:
        self._to_repeat = iter(self._choices) if self._choices else None
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_kink = func in (F.relu, F.max_pool2d) and torch.is_grad_enabled() and args[0].requires_grad
        if not is_kink or may_be_replayed():
            return func(*args, **kwargs)
        x: Tensor = args[0]
        if self._to_repeat is None:
            choice = x <= 0 if func is F.relu else func(*args, **{**kwargs, "return_indices": True})[1]
            self._choices.append(((func, x.shape), choice))
            return func(*args, **kwargs)
        call, choice = next(self._to_repeat, (None, x))
        if call != (func, x.shape):  # the model has taken another way, as one of experts may
            return func(*args, **kwargs)
        if func is F.relu:
            return x.masked_fill_(choice, 0) if kwargs.get("inplace") else x.masked_fill(choice, 0)
        return x.flatten(-2).gather(-1, choice.flatten(-2)).view(choice.shape)
