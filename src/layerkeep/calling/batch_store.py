"""Holding drawn batches with bounded memory."""

import os
import tempfile
import weakref
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

from layerkeep.calling.batches import Batch, map_leaves
from layerkeep.system.errors import explaining

MEMORY_BYTES = 64 * 2**20


@dataclass(frozen=True)
class _OnDisk:
    offset: int
    shape: torch.Size
    dtype: torch.dtype


class BatchStore:
    """Keeps tensors in memory up to `MEMORY_BYTES`, and the rest in a nameless temporary file."""

    def __init__(self) -> None:
        self._held_bytes = 0
        self._file: IO[bytes] | None = None

    def put(self, batch: Batch) -> Batch:
        """A receipt for `get`."""
        return map_leaves(self._put, batch)

    def get(self, receipt: Batch) -> Batch:
        return map_leaves(self._get, receipt)

    def _put(self, part: Any) -> Any:
        if not isinstance(part, Tensor) or part.numel() <= 1 or part.layout != torch.strided:
            return part
        if self._held_bytes + part.nbytes <= MEMORY_BYTES:
            self._held_bytes += part.nbytes
            return part
        remedy = "Free some space there, or set TMPDIR to another folder."
        with explaining((OSError,), f"Could not write a temporary file in {tempfile.gettempdir()}", remedy):
            if self._file is None:
                self._file = file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the store)
                weakref.finalize(self, file.raw.close)  # past the buffer, or a full disk would fail again
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(part.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            self._file.flush()
        return _OnDisk(offset, part.shape, part.dtype)

    def _get(self, part: Any) -> Any:
        if not isinstance(part, _OnDisk) or self._file is None:
            return part
        self._file.seek(part.offset)
        content = bytearray(self._file.read(part.shape.numel() * part.dtype.itemsize))
        return torch.frombuffer(content, dtype=part.dtype).view(part.shape)
