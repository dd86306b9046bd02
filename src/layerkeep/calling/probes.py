"""Probes: old inputs, each kept with the predictions that an earlier model made on it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from layerkeep.calling import noise, padding
from layerkeep.calling.batches import Batch, count_elements, join, signature, take_rows, to_device
from layerkeep.calling.objective import Objective
from layerkeep.calling.packing import TokensAndLabels, attention_span, packed, unpadded
from layerkeep.calling.prediction import IGNORED_LABEL
from layerkeep.calling.reference import Reference, keyed_uniforms
from layerkeep.calling.sampling import Chunk, Sample
from layerkeep.system.distributed import Ranks
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.progress import tracked


@dataclass(frozen=True)
class Probe:
    batch: Batch
    """Of this one sample."""
    reference: Reference
    is_private: bool = False
    """Whether it holds words that the user did not ask to have stored."""

    @cached_property
    def kind(self) -> Hashable:
        return signature(self.batch), self.reference.outputs.shape[1]

    @cached_property
    def elements(self) -> int:
        return count_elements(self.batch)


@dataclass(frozen=True)
class Probes:
    """In random order, so that any slice of them is a uniform sample."""

    members: Sequence[Probe] = ()
    most_elements: int = 0
    """The size of the largest batch that is known to fit."""

    @classmethod
    def record(cls, objective: Objective, sample: Sample, seed: int) -> "Probes":
        """The model's present predictions on `sample`. Every rank gets all of them."""
        found: list[tuple[int, Probe]] = []
        largest = 0
        with sample.ranks.together():
            for chunk in tracked(list(sample), f"Recording the model's predictions on {sample.size} inputs"):
                found += zip(chunk.indices.tolist(), _recorded(objective, chunk, seed), strict=True)
                largest = max(largest, count_elements(chunk.batch))
        by_index = {index: probe for own in sample.ranks.gather(found) for index, probe in own}
        indices = np.array(sorted(by_index), dtype=np.int64)
        members = [by_index[index] for index in indices[np.argsort(noise.uniform(seed, indices))]]
        scored = [probe for probe in members if len(probe.reference.outputs)]
        return cls(scored, max(sample.ranks.gather(largest)))

    def __len__(self) -> int:
        return len(self.members)

    @property
    def units(self) -> int:
        """What a mean divides by: the samples, or the scored tokens."""
        return sum(len(probe.reference.outputs) for probe in self.members)

    def take(self, places: Sequence[int]) -> "Probes":
        return replace(self, members=[self.members[place] for place in places])

    def whole(self) -> "Probes":
        return self.take(range(len(self)))

    def recorded_again(self, objective: Objective, seed: int) -> "Probes":
        """The same inputs, with the model's present predictions."""
        renewed: dict[int, Probe] = {}
        for places, batch in self._batches(objective):
            chunk = Chunk(batch, np.array(places, dtype=np.int64))
            renewed |= zip(places, _recorded(objective, chunk, seed), strict=True)
        members = [replace(renewed[at], is_private=old.is_private) for at, old in enumerate(self.members)]
        return replace(self, members=members)

    def divergences(self, objective: Objective, as_loss: bool = False) -> Iterator[tuple[list[int], Tensor]]:
        """A batch at a time: the probes' places, and the KL divergence of each of their scored rows."""
        for places, scored_rows in self._passes(objective, as_loss):
            reference = Reference.joined([self.members[place].reference for place in places])
            rows = scored_rows()
            if len(rows) != len(reference.outputs) or rows.shape[1] < reference.width:
                raise LayerkeepError(
                    f"The model gives outputs of shape {tuple(rows.shape)} on probes for which it gave "
                    f"{len(reference.outputs)} rows of at least {reference.width}. Use the model that the "
                    "probes were made for. Its outputs may grow, but not shrink."
                )
            divergences = reference.divergence(objective.family, rows, as_loss)
            del rows
            yield places, divergences

    @torch.no_grad()
    def drift(self, objective: Objective) -> float:
        """The mean KL divergence from the recorded predictions to the model's present ones."""
        return max(0.0, sum(part.sum().item() for _, part in self.divergences(objective)) / self.units)

    def _passes(
        self, objective: Objective, as_loss: bool
    ) -> Iterator[tuple[list[int], Callable[[], Tensor]]]:
        """The places of the probes that run together, and the call that gives their scored rows."""
        batches = [probe.batch for probe in self.members]
        if passages := _packable(objective, batches):
            for places, row in packed(passages, self.most_elements // len(padding.PASSAGE_KEYS)):
                yield places, partial(row.logits if as_loss else row.finite_logits, objective.model)
            return
        rows_of = objective.rows_unchecked if as_loss else lambda batch: objective.predict(batch).scored.rows
        for places, batch in self._batches(objective):
            yield places, partial(rows_of, batch)

    def _batches(self, objective: Objective) -> Iterator[tuple[list[int], Batch]]:
        by_kind: dict[Hashable, list[int]] = {}
        padded = [
            {} if objective.has_forward else padding.padded_keys(each.batch, objective.likelihood)
            for each in self.members
        ]
        for place, (probe, keys) in enumerate(zip(self.members, padded, strict=True)):
            kind = padding.signature_without_lengths(probe.batch, keys) if keys else probe.kind
            by_kind.setdefault(kind, []).append(place)
        for alike in by_kind.values():
            waiting, keys = sorted(alike, key=lambda place: -self.members[place].elements), padded[alike[0]]
            while waiting:
                size = max(1, self.most_elements // max(1, self.members[waiting[0]].elements))
                places, waiting = waiting[:size], waiting[size:]
                samples = [self.members[place].batch for place in places]
                yield places, padding.joined(samples, keys) if keys else join(samples)


def _packable(objective: Objective, batches: Sequence[Batch]) -> list[TokensAndLabels]:
    """The batches' passages, or none if they cannot all be packed."""
    if objective.has_forward or not all(padding.is_passage(each, objective.likelihood) for each in batches):
        return []
    return unpadded(batches, attention_span(objective.model))


@dataclass(frozen=True)
class DealtProbes(Probes):
    """Its `members` are only this rank's. All ranks together `take` the probes that they want to use."""

    size: int = 0

    @classmethod
    def of(cls, probes: Probes) -> "DealtProbes":
        ranks = Ranks.current()
        own = [
            # A reference is a view, which would keep the other ranks' alive.
            replace(probe, reference=Reference.joined([probe.reference]))
            for probe in probes.members[ranks.rank :: ranks.size]
        ]
        return cls(own, probes.most_elements, len(probes))

    def __len__(self) -> int:
        return self.size

    def take(self, places: Sequence[int]) -> Probes:
        ranks = Ranks.current()
        own = {
            place: self.members[place // ranks.size] for place in places if place % ranks.size == ranks.rank
        }
        by_rank = ranks.gather(own)
        return Probes([by_rank[place % ranks.size][place] for place in places], self.most_elements)


@torch.no_grad()
def _recorded(objective: Objective, chunk: Chunk, seed: int) -> list[Probe]:
    batch = to_device(chunk.batch, torch.device("cpu"))
    if passages := _packable(objective, [batch]):
        rows = torch.cat([row.finite_logits(objective.model) for _, row in packed(passages)])
        counts = [sum(label != IGNORED_LABEL for label in labels[1:]) for _, labels in passages]
        owners = np.repeat(np.arange(len(counts)), counts)
        family, uniforms = objective.family, keyed_uniforms(rows, owners, seed, chunk.indices)
    else:
        prediction = objective.predict(chunk.batch)
        rows, counts = (
            prediction.scored.rows,
            prediction.scored.owners.bincount(minlength=prediction.size).tolist(),
        )
        family, uniforms = prediction.family, prediction.uniforms(seed, chunk.indices)
    parts = Reference.of(family, rows, uniforms).split(counts)
    return [Probe(take_rows(batch, [row]), part) for row, part in enumerate(parts)]
