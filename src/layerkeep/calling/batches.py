"""Counting, cutting and joining the samples of a user's batch, whatever its nesting."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from layerkeep.system.devices import sent_to
from layerkeep.system.errors import LayerkeepError

Batch: TypeAlias = Any


class Entries(list[Any]):
    """A list with one entry for each sample, such as a dict or a tensor of its own length."""


def map_leaves(function: Callable[[Any], Any], batch: Batch, into_entries: bool = True) -> Batch:
    """Rebuild `batch` around `function` of each tensor, list of plain values or constant."""
    if isinstance(batch, PackedSequence):
        raise _cannot_be_cut("PackedSequence")
    if isinstance(batch, Mapping):
        return {key: map_leaves(function, value, into_entries) for key, value in batch.items()}
    is_nesting = isinstance(batch, tuple | list) and not is_column(batch)
    if into_entries if isinstance(batch, Entries) else is_nesting:
        parts = [map_leaves(function, part, into_entries) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return function(batch)


def leaves(batch: Batch, into_entries: bool = True) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, batch, into_entries)
    return found


def batch_size(batch: Batch) -> int:
    parts = leaves(batch, into_entries=False)
    for shows_size in (_is_entries, is_array, is_column):
        for part in parts:
            if shows_size(part):
                return len(part)
    raise LayerkeepError(
        f"A batch holds no tensor (it is a {type(batch).__name__}). Give an iterable of batches, "
        "each (inputs, targets) or a mapping with 'labels', such as a DataLoader."
    )


def count_elements(batch: Batch) -> int:
    return sum(part.numel() for part in leaves(batch) if isinstance(part, Tensor))


def take_rows(batch: Batch, rows: Sequence[int]) -> Batch:
    """A copy of the samples at `rows`."""
    size, chosen = batch_size(batch), [int(row) for row in rows]

    def take(part: Any) -> Any:
        if not _has_rows(part, size):
            return part
        if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
            return torch.from_numpy(part[chosen])
        if isinstance(part, Tensor):
            if part.is_nested or part.layout != torch.strided:
                raise _cannot_be_cut("nested tensor" if part.is_nested else "sparse tensor")
            return part.detach()[chosen]
        if isinstance(part, Entries):
            return Entries(map_leaves(_copied, part[row]) for row in chosen)
        return [part[row] for row in chosen]

    return map_leaves(take, batch, into_entries=False)


def in_batches(batch: Batch, size: int = 16) -> list[Batch]:
    """One large batch as several of at most `size` samples."""
    rows = range(batch_size(batch))
    return [take_rows(batch, rows[start : start + size]) for start in rows[::size]]


def uncut_shapes(batch: Batch) -> list[tuple[int, ...]]:
    """The shapes of the tensors that `take_rows` leaves whole, as constants of the batch."""
    size, parts = batch_size(batch), leaves(batch, into_entries=False)
    return [tuple(part.shape) for part in parts if is_array(part) and len(part) != size]


def signature(batch: Batch) -> Hashable:
    """Equal for batches that `join` can put together."""
    size = batch_size(batch)

    def describe(part: Any) -> Hashable:
        if _has_rows(part, size):
            return (part.shape[1:], part.dtype) if isinstance(part, Tensor) else "column"
        if isinstance(part, Tensor) and part.ndim == 0:
            return ("scalar", part.item())
        return part if isinstance(part, str | int | float | None) else ("object", id(part))

    return repr(map_leaves(describe, batch, into_entries=False))


def join(parts: Sequence[Batch]) -> Batch:
    """One batch from several of equal `signature`."""
    if len(parts) == 1:
        return parts[0]
    size = batch_size(parts[0])
    by_part = [leaves(part, into_entries=False) for part in parts]
    columns: Iterator[tuple[Any, ...]] = zip(*by_part, strict=True)

    def concatenate(first: Any) -> Any:
        column = next(columns)
        if not _has_rows(first, size):
            return first
        if isinstance(first, Tensor):
            return torch.cat(column)
        rows = [row for part in column for row in part]
        return Entries(rows) if isinstance(first, Entries) else rows

    return map_leaves(concatenate, parts[0], into_entries=False)


def to_device(batch: Batch, device: torch.device) -> Batch:
    return map_leaves(lambda part: sent_to(part, device) if isinstance(part, Tensor) else part, batch)


def is_array(part: Any) -> bool:
    return isinstance(part, Tensor | np.ndarray) and part.ndim > 0


def is_column(part: Any) -> bool:
    return isinstance(part, tuple | list) and bool(part) and isinstance(part[0], str | bytes | int | float)


def _cannot_be_cut(kind: str) -> LayerkeepError:
    return LayerkeepError(
        f"A batch holds a {kind}, which cannot be cut into samples. Give a dense tensor with the samples "
        f"first, or a list with one for each sample, and make the {kind} in forward=."
    )


def _is_entries(part: Any) -> bool:
    return isinstance(part, Entries)


def _has_rows(part: Any, size: int) -> bool:
    return (is_array(part) or is_column(part) or _is_entries(part)) and len(part) == size


def _copied(part: Any) -> Any:
    return part.detach().clone() if isinstance(part, Tensor) else part
