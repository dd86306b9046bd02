"""Calls around each real step of an optimizer, whichever library drives it."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from layerkeep.system.errors import LayerkeepError

_HOOKED: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
# Weakly, since the hooks on all optimizers must not keep a forgotten Keeper and its model alive.
_BYSTANDERS: "weakref.WeakSet[Bystander]" = weakref.WeakSet()
_HOOKS_ON_ALL: list[RemovableHandle] = []


class StepListener(Protocol):
    def before_update(self, gradient_scale: Tensor | float) -> Tensor | None:
        """The gradients are ready. What is returned is added to a closure's loss."""

    def after_update(self) -> None: ...


class Bystander(Protocol):
    """It is told of the steps of every optimizer in the process."""

    def before_other(self, other: Optimizer) -> None: ...

    def after_other(self, other: Optimizer) -> None: ...


def innermost(optimizer: object) -> Optimizer:
    """The torch optimizer inside the wrappers of Accelerate and Lightning, and of SAM or Lookahead."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise LayerkeepError(f"attach() takes a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    inside = {
        part
        for part in vars(optimizer).values()
        if isinstance(part, Optimizer) and part is not optimizer and held_ids(part) == held_ids(optimizer)
    }
    return inside.pop() if len(inside) == 1 else optimizer


def held_ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def is_hooked(optimizer: Optimizer) -> bool:
    return optimizer in _HOOKED


def is_stepping(optimizer: Optimizer) -> bool:
    # The stack is asked because a depth counter would be left wrong by an exception.
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "step" and frame.f_locals.get("self") is optimizer:
            return True
    return False


def hook_steps(optimizer: Optimizer, listener: StepListener, bystander: Bystander) -> Callable[[], None]:
    """Returns the function that takes the hooks off again."""
    if optimizer in _HOOKED:
        raise LayerkeepError(
            "Another Keeper is attached to this optimizer, so protection would be applied twice. "
            "Close that Keeper or remove its handle first."
        )

    def before(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise LayerkeepError(
                "optimizer.step() is being captured in a CUDA graph, whose replays would go unprotected. "
                "Capture only the forward and backward passes, and step outside the graph."
            )
        if _is_idle_call(optimizer):
            return None
        scale = getattr(optimizer, "grad_scale", None)
        scale = 1.0 if scale is None else scale
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            listener.before_update(scale)
            return None

        def closure_then_listener() -> Any:
            loss = closure()
            extra = listener.before_update(scale)
            return loss if loss is None or extra is None else loss + extra

        if len(args) > 1:
            return (args[0], closure_then_listener, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_listener}

    def after(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        if not _is_idle_call(optimizer):
            listener.after_update()

    hooks = [
        optimizer.register_step_pre_hook(torch.compiler.disable(before)),
        optimizer.register_step_post_hook(torch.compiler.disable(after)),
    ]
    _HOOKED.add(optimizer)
    _BYSTANDERS.add(bystander)
    if not _HOOKS_ON_ALL:
        _HOOKS_ON_ALL.append(register_optimizer_step_pre_hook(torch.compiler.disable(_before_any)))
        _HOOKS_ON_ALL.append(register_optimizer_step_post_hook(torch.compiler.disable(_after_any)))

    def unhook() -> None:
        for hook in hooks:
            hook.remove()
        _HOOKED.discard(optimizer)
        _BYSTANDERS.discard(bystander)
        while _HOOKS_ON_ALL and not _BYSTANDERS:
            _HOOKS_ON_ALL.pop().remove()

    return unhook


def _before_any(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    for bystander in list(_BYSTANDERS):
        bystander.before_other(optimizer)


def _after_any(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    for bystander in list(_BYSTANDERS):
        bystander.after_other(optimizer)


def _is_idle_call(optimizer: Optimizer) -> bool:
    """A step that a GradScaler has told a fused optimizer to skip, or a subclass's super().step()."""
    found_inf = getattr(optimizer, "found_inf", None)
    return (found_inf is not None and bool(found_inf)) or is_stepping(optimizer)
