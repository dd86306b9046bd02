"""The conditions under which a model is measured, whatever the caller's own are."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

# Larger buffers are tables or quantised weights, which a forward pass only reads.
_LARGEST_RESTORED_BUFFER = 2**16


@contextmanager
def measuring(model: nn.Module) -> Iterator[None]:
    """Eval mode, with gradients and without autocast. Modes, buffers and random state come back."""
    modes = [(module, module.training) for module in model.modules()]
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(same_random_numbers(model))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        for device in _accelerators(model):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if "torch._dynamo" in sys.modules:
            # The model, a part of it or forward= may be compiled.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if any(_is_recurrent(module) for module, _ in modes):
            stack.enter_context(_without_cudnn())
        stack.enter_context(_without_reentrant_checkpoints())
        stack.enter_context(_restoring_buffers(model))
        try:
            model.eval()
            for module, _ in modes:
                # In eval mode, bitsandbytes repacks such a layer for good, into a form without gradients.
                if vars(module).get("support_avx512bf16_for_cpu"):
                    module.training = True
            yield
        finally:
            for module, training in modes:
                # A module's own train() may do more than set the flag, such as unmerge an adapter.
                if training and type(module).train is not nn.Module.train:
                    module.train()
                module.training = training


@contextmanager
def same_random_numbers(model: nn.Module) -> Iterator[None]:
    """What follows the block draws the numbers that the block drew."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for device in _accelerators(model):
            stack.enter_context(torch.random.fork_rng(devices=[device], device_type=device.type))
        yield


def _is_recurrent(module: nn.Module) -> bool:
    scripted = module.original_name if isinstance(module, torch.jit.ScriptModule) else None
    return isinstance(module, nn.RNNBase) or scripted in ("RNN", "LSTM", "GRU")


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Its recurrent kernels have no derivative in eval mode, and no second derivative at all."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def _accelerators(model: nn.Module) -> set[torch.device]:
    """An offloaded weight is on the meta device between its uses."""
    return {each.device for each in model.parameters()} - {torch.device("cpu"), torch.device("meta")}


@contextmanager
def _restoring_buffers(model: nn.Module) -> Iterator[None]:
    """Counters and quantisation observers move in eval mode too."""
    buffers = [
        buffer
        for buffer in model.buffers()
        if type(buffer) is torch.Tensor
        and buffer.layout == torch.strided
        and not (buffer.is_meta or buffer.is_inference() or 0 in buffer.stride())
        and buffer.numel() <= _LARGEST_RESTORED_BUFFER
    ]
    copies = [buffer.detach().clone() for buffer in buffers]
    try:
        yield
    finally:
        # All are written, since asking which have changed would make the device wait.
        for buffer, before in zip(buffers, copies, strict=True):
            if buffer.shape == before.shape:
                buffer.data.copy_(before)


@contextmanager
def _without_reentrant_checkpoints() -> Iterator[None]:
    """Reentrant checkpoints refuse torch.autograd.grad, so their function is run directly."""
    if "apply" in vars(CheckpointFunction):
        yield
        return

    def run_directly(function: Callable[..., Any], _preserve_rng: bool, *arguments: Any) -> Any:
        return function(*arguments)

    CheckpointFunction.apply = staticmethod(run_directly)
    try:
        yield
    finally:
        del CheckpointFunction.apply


@contextmanager
def unfrozen(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    try:
        for parameter in frozen:
            parameter.requires_grad_(True)
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
