"""Large tensors that wait in a temporary file, and still look like tensors."""

from functools import partial

import torch
from torch import Tensor

from layerkeep.calling.batch_store import BatchStore
from layerkeep.system.computed import Computed
from layerkeep.system.heap import release_freed_memory


class Shelf:
    """Its file goes with the last of its tensors."""

    def __init__(self, kind: type[Computed] = Computed) -> None:
        self._store, self._kind = BatchStore(), kind

    def keep(self, value: Tensor, device: torch.device | None = None) -> Tensor:
        """`value`, read again at each use, and then sent to `device` or to its own."""
        release_freed_memory(value)
        return self._kind.like(value, partial(self._store.get, self._store.put(value)), device)
