"""The one shape of what stands in for a model's old data, whatever its kind."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from layerkeep.calling.batches import Batch, leaves, to_device
from layerkeep.calling.probes import Probes
from layerkeep.calling.sampling import Sample, draw
from layerkeep.system.errors import LayerkeepError

MOST_BYTES = 2**27
"""Of a task's inputs that become probes, since every checkpoint holds them."""
FEWEST_SAMPLES, USUAL_SAMPLES = 12, 160
_HELD_OUT_SHARE = 1 / 6


@runtime_checkable
class StandIns(Protocol):
    """Batches, divided by what they are for. `writing.generation.SelfGenerated` is one."""

    @property
    def written(self) -> Sequence[Batch]:
        """To train on."""

    @property
    def held_out(self) -> Sequence[Batch]:
        """To measure on."""

    @property
    def own(self) -> Sequence[Batch]:
        """For a curvature only. These are not stored."""

    @property
    def has_near(self) -> bool:
        """Whether a new task's inputs took part in making them."""

    @property
    def key(self) -> str:
        """Locks the private ones in a state that is shared."""

    def finish(self, probes: Probes, for_training: bool) -> Probes:
        """Probes that were recorded on these, as they are to be kept, with the private ones marked."""

    def __iter__(self) -> Iterator[Batch]: ...


@dataclass(frozen=True, repr=False)
class Inputs:
    """Stand-ins that are all private."""

    written: Sequence[Batch]
    held_out: Sequence[Batch]
    has_near: bool
    key: str
    own: Sequence[Batch] = field(default=())

    def __iter__(self) -> Iterator[Batch]:
        return iter((*self.written, *self.held_out, *self.own))

    def finish(self, probes: Probes, for_training: bool) -> Probes:
        return replace(probes, members=[replace(probe, is_private=True) for probe in probes.members])


def divided(batches: Sequence[Batch], seed: int, has_near: bool) -> Inputs:
    """With some samples held out, by lot."""
    sample = draw(batches, None, seed, distributed=False)
    if sample.size < 2 and has_near:
        raise LayerkeepError("One input cannot stand in for old data, since one is held out. Give more.")
    count = max(1, round(_HELD_OUT_SHARE * sample.size))
    written, held_out = _batches(sample.part(count, sample.size)), _batches(sample.part(0, count))
    return Inputs(written, held_out, has_near, digest(batches))


def as_stand_ins(made: Iterable[Batch], seed: int) -> StandIns:
    """A kind may give plain batches."""
    return made if isinstance(made, StandIns) else divided(list(made), seed, has_near=True)


def some_of(batches: Iterable[Batch], count: int, seed: int) -> list[Batch]:
    """That many samples, or as many as a state has room for."""
    sample = draw(batches, count, seed, distributed=False)
    room = MOST_BYTES // max(1, size_in_bytes(sample.first(1).batch))
    return _batches(sample.part(0, max(FEWEST_SAMPLES, room)))


def size_in_bytes(batch: Batch) -> int:
    return sum(part.nbytes for part in leaves(batch) if isinstance(part, Tensor))


def digest(batches: Iterable[Batch]) -> str:
    """What only someone who has all of them can know."""
    found = hashlib.sha256()
    for part in leaves(list(batches)):
        if isinstance(part, Tensor):
            found.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        elif isinstance(part, str | list):
            found.update(repr(part).encode())
    return found.hexdigest()


def _batches(sample: Sample) -> list[Batch]:
    return [to_device(chunk.batch, torch.device("cpu")) for chunk in sample]
