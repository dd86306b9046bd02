"""Activation checkpointing for the KL term, which runs in eval mode, where Transformers leaves it out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint


@contextmanager
def as_checkpointed_in_training(model: nn.Module) -> Iterator[None]:
    """The backward pass must lie inside the block too. Training mode itself would bring dropout back."""
    with ExitStack() as undo:
        for module in model.modules():
            if getattr(module, "gradient_checkpointing", False) and _is_a_layer(type(module)):
                members = vars(module)
                if "forward" in members:
                    undo.callback(members.__setitem__, "forward", members["forward"])
                else:
                    undo.callback(members.pop, "forward")
                members["forward"] = partial(_checkpointed, module.forward)
        yield


def _is_a_layer(kind: type) -> bool:
    return any(parent.__name__ == "GradientCheckpointingLayer" for parent in kind.__mro__)


def _checkpointed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if any(hasattr(each, "get_seq_length") for each in (*arguments, *options.values())):
        return forward(*arguments, **options)  # a second run would write to the cache again
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)
