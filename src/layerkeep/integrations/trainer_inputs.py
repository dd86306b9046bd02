"""A trainer's rows, as the batches that its model is given."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from layerkeep import LayerkeepError
from layerkeep.calling import noise
from layerkeep.calling.batches import Batch, in_batches
from layerkeep.calling.entries import EntryMarker
from layerkeep.calling.sampling import own_random_state
from layerkeep.kinds.stand_ins import FEWEST_SAMPLES, MOST_BYTES, size_in_bytes
from layerkeep.system.errors import explaining

_MOST_ROWS = 512
_LONGEST_SHARE = 1 / 8


def collated(rows: Any, collate: Any, size: int) -> list[Batch]:
    """Batches of at most `size`, from as many of `rows` as a state has room for. The same at every call."""
    remedy = "Give the callback data=, with inputs of the kind that the model is to keep."
    with own_random_state(seed=0), explaining((Exception,), "The data's collator fails", remedy):
        read: list[tuple[Any, Batch]] = []
        total = 0
        for row in islice(_in_drawn_order(rows, remedy), _MOST_ROWS):
            read.append((row, _checked(collate([row]), remedy)))
            total += size_in_bytes(read[-1][1])
            if total > MOST_BYTES and len(read) >= FEWEST_SAMPLES:
                break
        if size == 1:
            return [batch for _, batch in read]
        # Probes of one shape share a pass, so rows are padded together. The longest would pad the others.
        ordered = [row for row, _ in sorted(read, key=lambda pair: size_in_bytes(pair[1]))]
        cut = len(ordered) - int(_LONGEST_SHARE * len(ordered))
        groups = [collate(group) for part in (ordered[:cut], ordered[cut:]) for group in _by_data_set(part)]
        return [part for group in map(EntryMarker(), groups) for part in in_batches(group, size)]


def _by_data_set(rows: list[Any]) -> Iterable[list[Any]]:
    """The trainer of sentence-transformers takes several, each with columns and prompts of its own."""
    found: dict[object, list[Any]] = {}
    for row in rows:
        name = (tuple(row), row.get("dataset_name")) if isinstance(row, Mapping) else None
        found.setdefault(name, []).append(row)
    return found.values()


def _in_drawn_order(rows: Iterable[Any], remedy: str) -> Iterator[Any]:
    if isinstance(rows, Sized) and hasattr(rows, "__getitem__") and not isinstance(rows, IterableDataset):
        return (rows[place] for place in np.argsort(noise.uniform(0, np.arange(len(rows)))).tolist())
    if iter(rows) is iter(rows):
        raise LayerkeepError(
            f"The trainer's data can be read only once, so training would lose rows. {remedy}"
        )
    return iter(rows)


def _checked(batch: Any, remedy: str) -> Batch:
    if not isinstance(batch, Mapping) or not size_in_bytes(batch):
        raise LayerkeepError(f"The trainer's collator gives no tensors for the model. {remedy}")
    return dict(batch)
