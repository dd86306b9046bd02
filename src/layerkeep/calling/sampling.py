"""Drawing one fixed, uniform, seeded sample from any iterable of batches."""

import hashlib
import math
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from layerkeep.calling import noise
from layerkeep.calling.batch_store import BatchStore
from layerkeep.calling.batches import Batch, batch_size, count_elements, join, leaves, signature, take_rows
from layerkeep.calling.entries import EntryMarker
from layerkeep.calling.layout_advice import SAMPLES_FIRST
from layerkeep.system.distributed import Ranks
from layerkeep.system.errors import LayerkeepError

Indices = NDArray[np.int64]


class Chunk(NamedTuple):
    """A batch, and the place of each of its samples in the data."""

    batch: Batch
    indices: Indices

    def take(self, rows: Iterable[int]) -> "Chunk":
        chosen = list(rows)
        return Chunk(take_rows(self.batch, chosen), self.indices[chosen])


class _Fragment(NamedTuple):
    receipt: Batch
    indices: Indices
    kind: Hashable


@dataclass(frozen=True)
class Sample:
    """This rank's share of the drawn samples. Every pass over it gives the same chunks."""

    ranks: Ranks
    _store: BatchStore
    _fragments: list[_Fragment]
    largest_batch: int
    """Of the data as it was given."""
    _drawn: Indices
    """Every rank's indices, in the order of their lots, so that any slice is uniform too."""
    most_elements: int | None = None
    """A limit on a chunk's tensors. A single sample may pass it."""

    @property
    def size(self) -> int:
        """The number of samples on all ranks."""
        return len(self._drawn)

    def part(self, start: int, stop: int, step: int = 1) -> "Sample":
        """A uniform subset, the same whatever the batching. A rank's share of it may be empty."""
        return replace(self, _drawn=self._drawn[start:stop:step])

    def first(self, count: int) -> Chunk:
        """At most that many of this rank's samples, to try the model on."""
        chunk = next(iter(self))
        return chunk.take(range(min(count, len(chunk.indices))))

    def mapped(self, function: Callable[[Batch], Batch]) -> "Sample":
        """The same samples, each chunk as `function` makes it."""
        store = BatchStore()
        made = ((function(chunk.batch), chunk.indices) for chunk in self)
        fragments = [_Fragment(store.put(batch), indices, signature(batch)) for batch, indices in made]
        return replace(self, _store=store, _fragments=fragments)

    def __iter__(self) -> Iterator[Chunk]:
        """Chunks no larger than the data's own batches, which the user knows to fit."""
        for chunk in self._joined_fragments():
            size, elements = len(chunk.indices), count_elements(chunk.batch)
            if self.most_elements is None or elements <= self.most_elements:
                yield chunk
                continue
            pieces = math.ceil(size / max(1, size * self.most_elements // elements))
            yield from (chunk.take(rows) for rows in np.array_split(np.arange(size), pieces))

    def _joined_fragments(self) -> Iterator[Chunk]:
        wanted = set(self._drawn.tolist())
        by_kind: dict[Hashable, list[_Fragment]] = {}
        for fragment in self._fragments:
            by_kind.setdefault(fragment.kind, []).append(fragment)
        for fragments in by_kind.values():
            waiting: list[Chunk] = []
            for fragment in fragments:
                rows = [row for row, index in enumerate(fragment.indices.tolist()) if index in wanted]
                if not rows:
                    continue
                if sum(len(chunk.indices) for chunk in waiting) + len(rows) > self.largest_batch:
                    yield _joined(waiting)
                    waiting = []
                waiting.append(Chunk(self._store.get(fragment.receipt), fragment.indices).take(rows))
            if waiting:
                yield _joined(waiting)


def draw(data: Iterable[Batch], samples: int | None, seed: int, distributed: bool = True) -> Sample:
    """Read `data` once and keep `samples` of its samples, or all with None.

    Every sample gets a lot from its index and the lowest lots win. Under torch.distributed, ranks that
    were given the same data divide the winners, and ranks that were given shards draw in proportion.
    """
    ranks = Ranks.current() if distributed else Ranks()
    store = BatchStore()
    with ranks.together(), torch.inference_mode(False), ExitStack() as stack:
        _check_arguments(data, samples, seed)
        stack.enter_context(own_random_state(int(seed)))
        lottery = _Lottery(samples, int(seed))
        fragments = [
            _Fragment(store.put(chunk.batch), chunk.indices, signature(chunk.batch))
            for chunk in _candidates(data, lottery)
        ]
        if lottery.seen == 0:
            raise LayerkeepError(
                "The data holds no samples. Give at least one batch; a generator can be read only once."
            )
    sample = Sample(Ranks(), store, fragments, lottery.largest_batch, lottery.winners())
    return sample if ranks.size == 1 else _divide(sample, lottery, ranks)


@contextmanager
def own_random_state(seed: int) -> Iterator[None]:
    """A loader that shuffles or augments, by torch, NumPy or Python, then repeats itself for one seed."""
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed % 2**64)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)


class _Lottery:
    def __init__(self, samples: int | None, seed: int) -> None:
        self.samples, self.seed = samples, seed
        self.seen = 0
        self.largest_batch = 0
        self._lowest = np.empty(0)

    def enter(self, count: int) -> tuple[list[int], Indices]:
        """The rows and indices of those among the next `count` samples that can still win."""
        indices = np.arange(self.seen, self.seen + count)
        self.seen += count
        self.largest_batch = max(self.largest_batch, count)
        if self.samples is None or count == 0:
            return list(range(count)), indices
        lots = noise.uniform(self.seed, indices)
        self._lowest = np.sort(np.concatenate([self._lowest, lots]), kind="stable")[: self.samples]
        rows = np.flatnonzero(lots <= self._lowest[-1])
        return rows.tolist(), indices[rows]

    def winners(self) -> Indices:
        return np.argsort(noise.uniform(self.seed, np.arange(self.seen)))[: self.samples]


def _candidates(data: Iterable[Batch], lottery: _Lottery) -> Iterator[Chunk]:
    has_keys = isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)
    if has_keys and type(data) is DataLoader and data.batch_sampler is not None:
        yield from _load_winners_only(data, data.batch_sampler, lottery)
        return
    for batch in map(EntryMarker(), data):
        rows, indices = lottery.enter(batch_size(batch))
        if rows:
            yield Chunk(take_rows(batch, rows), indices)


def _load_winners_only(
    loader: DataLoader[Batch], batch_sampler: Iterable[list[Any]], lottery: _Lottery
) -> Iterator[Chunk]:
    keys = []
    for batch_keys in batch_sampler:
        lottery.enter(len(batch_keys))
        keys.extend(batch_keys)
    winners, step = np.sort(lottery.winners()), max(lottery.largest_batch, 1)
    groups = [winners[start : start + step] for start in range(0, len(winners), step)]
    narrowed = DataLoader(
        loader.dataset,
        # Copies fill the last batch, since a collate_fn such as Mixup's may count on the loader's own size.
        batch_sampler=[[keys[index] for index in np.resize(group, step)] for group in groups],
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
    for batch, group in zip(map(EntryMarker(), narrowed), groups, strict=True):
        if batch_size(batch) != step:
            raise LayerkeepError(
                f"The DataLoader made a batch of {batch_size(batch)} rows from {step} items. "
                f"If its collate_fn packs or drops items, pass iter(loader) instead. {SAMPLES_FIRST}"
            )
        yield Chunk(batch, group).take(range(len(group)))


def _divide(sample: Sample, lottery: _Lottery, ranks: Ranks) -> Sample:
    reports = ranks.gather((lottery.seen, _fingerprint(sample)))
    if len(set(reports)) == 1:
        if sample.size < ranks.size:
            return sample
        mine = sample._drawn[ranks.rank :: ranks.size]
        fragments = [
            fragment._replace(indices=np.where(np.isin(fragment.indices, mine), fragment.indices, -1))
            for fragment in sample._fragments
        ]
        return replace(sample, ranks=ranks, _fragments=fragments)

    # Indices interleave as DistributedSampler deals them.
    share = min(1.0, (lottery.samples or np.inf) / sum(seen for seen, _ in reports))
    mine = sample._drawn[: max(1, round(share * lottery.seen))] * ranks.size + ranks.rank
    drawn = np.concatenate(ranks.gather(mine))
    fragments = [
        fragment._replace(indices=fragment.indices * ranks.size + ranks.rank)
        for fragment in sample._fragments
    ]
    in_lot_order = drawn[np.argsort(noise.uniform(lottery.seed, drawn))]
    return replace(sample, ranks=ranks, _fragments=fragments, _drawn=in_lot_order)


def _fingerprint(sample: Sample) -> str:
    digest = hashlib.sha256()
    for chunk in sample:
        for part in leaves(chunk.batch):
            if isinstance(part, Tensor):
                digest.update(part.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            elif isinstance(part, list):
                digest.update(repr(part).encode())
    return digest.hexdigest()


def _joined(chunks: list[Chunk]) -> Chunk:
    return Chunk(join([chunk.batch for chunk in chunks]), np.concatenate([chunk.indices for chunk in chunks]))


def _check_arguments(data: object, samples: object, seed: object) -> None:
    if samples is not None and (
        not isinstance(samples, Integral) or isinstance(samples, bool) or samples < 1
    ):
        raise LayerkeepError(f"samples must be a positive whole number, or None for all; got {samples!r}.")
    if not isinstance(seed, Integral):
        raise LayerkeepError(f"seed must be a whole number; got {seed!r}.")
    is_one_batch = isinstance(data, Tensor | Mapping) or (
        isinstance(data, tuple) and len(data) == 2 and all(isinstance(part, Tensor) for part in data)
    )
    if is_one_batch:
        raise LayerkeepError("The data is a single batch, not an iterable of batches. Pass [batch].")
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise LayerkeepError(
            "The data is a Dataset of single samples. Pass DataLoader(dataset, batch_size=32)."
        )
    if not isinstance(data, Iterable) or isinstance(data, str):
        raise LayerkeepError(
            f"The data must be an iterable of batches, such as a DataLoader; got {type(data).__name__}."
        )
