"""A trainer's rows, as the batches that its model is given."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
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
_REMEDY = "Give the callback data=, with inputs of the kind that the model is to keep."


class Collated:
    """As many of the rows as a state has room for. The same rows give the same batches."""

    def __init__(self, rows: Any, collate: Any) -> None:
        self._collate, self._rows = collate, []
        self.alone: list[Batch] = []
        """A batch for each row."""
        total = 0
        with _collating():
            for row in islice(_in_drawn_order(rows), _MOST_ROWS):
                self._rows.append(row)
                self.alone.append(_checked(collate([row])))
                total += size_in_bytes(self.alone[-1])
                if total > MOST_BYTES and len(self.alone) >= FEWEST_SAMPLES:
                    break

    def in_batches(self, size: int) -> list[Batch]:
        if size == 1:
            return self.alone
        # Probes of one shape share a pass, so rows are padded together. The longest would pad the others.
        ordered = [self._rows[at] for at in np.argsort(list(map(size_in_bytes, self.alone)), kind="stable")]
        cut = len(ordered) - int(_LONGEST_SHARE * len(ordered))
        with _collating():
            groups = [
                self._collate(own) for part in (ordered[:cut], ordered[cut:]) for own in _by_data_set(part)
            ]
            return [part for group in map(EntryMarker(), groups) for part in in_batches(group, size)]


@contextmanager
def _collating() -> Iterator[None]:
    with own_random_state(seed=0), explaining((Exception,), "The data's collator fails", _REMEDY):
        yield


def _by_data_set(rows: list[Any]) -> Iterable[list[Any]]:
    """The trainer of sentence-transformers takes several, each with columns and prompts of its own."""
    found: dict[object, list[Any]] = {}
    for row in rows:
        name = (tuple(row), row.get("dataset_name")) if isinstance(row, Mapping) else None
        found.setdefault(name, []).append(row)
    return found.values()


def _in_drawn_order(rows: Iterable[Any]) -> Iterator[Any]:
    if isinstance(rows, Sized) and hasattr(rows, "__getitem__") and not isinstance(rows, IterableDataset):
        return (rows[place] for place in np.argsort(noise.uniform(0, np.arange(len(rows)))).tolist())
    if iter(rows) is iter(rows):
        raise LayerkeepError(
            f"The trainer's data can be read only once, so training would lose rows. {_REMEDY}"
        )
    return iter(rows)


def _checked(batch: Any) -> Batch:
    if not isinstance(batch, Mapping) or not size_in_bytes(batch):
        raise LayerkeepError(f"The trainer's collator gives no tensors for the model. {_REMEDY}")
    return dict(batch)
