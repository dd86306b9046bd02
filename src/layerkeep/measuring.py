"""The conditions under which a model is measured, whatever the caller's own are."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction


@contextmanager
def measuring(model: nn.Module) -> Iterator[None]:
    """Eval mode, with gradients and without autocast. Modes and random state come back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    devices = {parameter.device for parameter in model.parameters()} - {torch.device("cpu")}
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        for device in devices:
            stack.enter_context(torch.random.fork_rng(devices=[device], device_type=device.type))
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if any(type(module).__name__ == "OptimizedModule" for module in model.modules()):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_without_reentrant_checkpoints())
        try:
            model.eval()
            yield
        finally:
            for module, training in modes:
                module.training = training


@contextmanager
def _without_reentrant_checkpoints() -> Iterator[None]:
    """Reentrant checkpoints refuse torch.autograd.grad, so their function is run directly."""
    if "apply" in vars(CheckpointFunction):
        yield
        return

    def run_directly(function: Callable[..., Any], _preserve_rng: bool, *arguments: Any) -> Any:
        return function(*arguments)

    CheckpointFunction.apply = staticmethod(run_directly)  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        del CheckpointFunction.apply
