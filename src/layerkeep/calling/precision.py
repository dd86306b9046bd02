"""Half-precision models are measured in float32: their own rounding is larger than the tolerance."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from layerkeep.calling.batches import Batch, map_leaves
from layerkeep.system.computed import is_computed
from layerkeep.system.on_demand import Converted


def _is_half(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype in (torch.float16, torch.bfloat16)


@contextmanager
def full_precision(model: nn.Module, copy_frozen: bool = True) -> Iterator[None]:
    """Without `copy_frozen`, a frozen matrix is widened for each operation, and not held in float32.

    Another tensor then stands in its place.
    """
    with ExitStack() as undo:
        if not copy_frozen:
            _widen_on_demand(model, undo)
        for tensor in (*model.parameters(), *model.buffers()):
            if _is_half(tensor):
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = tensor.data.float()
        yield


def _widen_on_demand(model: nn.Module, undo: ExitStack) -> None:
    stand_ins: dict[int, nn.Parameter] = {}
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # it keeps a list of its own weights
            continue
        for name, value in list(module._parameters.items()):
            if value is None or not (type(value) is nn.Parameter or is_computed(value)):
                continue
            if _is_half(value) and value.ndim > 1 and not value.requires_grad:
                if id(value) not in stand_ins:
                    widened = Converted(value.data, value.device, torch.float32).tensor()
                    stand_ins[id(value)] = nn.Parameter(widened, requires_grad=False)
                undo.callback(module._parameters.__setitem__, name, value)
                module._parameters[name] = stand_ins[id(value)]


def widen(batch: Batch) -> Batch:
    return map_leaves(lambda part: part.float() if _is_half(part) else part, batch)
