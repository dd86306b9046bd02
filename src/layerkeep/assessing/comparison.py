"""Two models' predictions on the same inputs, compared sample by sample and over all of their outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from scipy import stats

from layerkeep.assessing.abilities.classes import marks_by_class
from layerkeep.assessing.abilities.shares import Example, Mark, Source
from layerkeep.assessing.audit_result import Change
from layerkeep.assessing.inputs import NOTHING_SCORED
from layerkeep.assessing.neighbours import Neighbours
from layerkeep.calling.likelihoods import Categorical
from layerkeep.calling.objective import Objective
from layerkeep.calling.prediction import Prediction
from layerkeep.calling.reference import Reference
from layerkeep.calling.sampling import Chunk, Sample
from layerkeep.kinds.kind import Kind
from layerkeep.system.errors import LayerkeepError

_SHOWN = 10
_LARGEST_LOSS = 700.0  # whose exponential is finite


@dataclass
class SideBySide:
    before: Objective
    after: Objective
    kind: Kind
    tokenizer: Any
    classes: Sequence[str] | None
    source: Source = "own"
    """With any other, labels are not read."""
    marks: dict[int, list[Mark]] = field(default_factory=dict)
    """By sample, for a model with classes."""
    changes: list[Change] = field(default_factory=list)
    neighbours: Neighbours = field(default_factory=Neighbours)
    _units: list[int] = field(default_factory=list)
    _labelled: int = 0
    _hits: Any = field(default_factory=lambda: np.zeros(2))
    _losses: Any = field(default_factory=lambda: np.zeros(2))

    @torch.no_grad()
    def add(self, chunk: Chunk) -> None:
        old, new = self.before.predict(chunk.batch), self.after.predict(chunk.batch)
        rows, targets, owners = old.scored
        divergences = Reference(rows).divergence(old.family, new.scored.rows).clamp(min=0)
        if targets is not None and isinstance(old.family, Categorical) and targets.ndim == 1:
            self._labelled += len(targets)
            self._hits += [(each.scored.rows.argmax(1) == targets).sum().item() for each in (old, new)]
            self._losses += [each.losses().sum().item() for each in (old, new)]
        for owner in owners.unique().tolist():
            own = (owners == owner).nonzero()[:, 0]
            worst = int(divergences[own].argmax())
            shown = self._input(chunk, old, owner, len(own) - worst), divergences[own].mean().item()
            answers = (
                self.kind.shown_answer(each, each.scored.rows[own[worst]], self.tokenizer, self.classes)
                for each in (old, new)
            )
            self.changes.append(Change(int(chunk.indices[owner]), *shown, *answers))
            self._units.append(len(own))
            if self.kind.has_classes:
                labels = targets[own] if targets is not None and self.source == "own" else None
                self.marks[int(chunk.indices[owner])] = marks_by_class(
                    old.family, rows[own], new.scored.rows[own], labels, self.classes, self.source
                )
            if old.likelihood == "cosine":
                self.neighbours.add(int(chunk.indices[owner]), rows[own], new.scored.rows[own])

    @torch.no_grad()
    def _with_whole_answers(self, changes: Sequence[Change], sample: Sample) -> list[Change]:
        """Where the kind can show them. An embedder's answer is the nearest of the other inputs."""
        inputs = {change.index: change.input for change in self.changes}
        answers = {
            index: [f"nearest to {inputs[other]}" for other in pair]
            for index, pair in self.neighbours.nearest().items()
        }
        wanted = {change.index for change in changes} - answers.keys()
        for chunk in sample:
            for row in np.flatnonzero(np.isin(chunk.indices, list(wanted))).tolist():
                one = chunk.take([row]).batch
                found = [
                    self.kind.whole_answer(each, one, self.tokenizer, self.classes)
                    for each in (self.before, self.after)
                ]
                if found[0] != found[1]:  # otherwise the position that changed most says more
                    answers[int(chunk.indices[row])] = list(map(str, found))
        return [
            replace(change, before=pair[0], after=pair[1]) if (pair := answers.get(change.index)) else change
            for change in changes
        ]

    def worst(self, sample: Sample) -> tuple[list[Change], list[Example]]:
        """The inputs with the most drift. Among the examples, those whose answer was lost go first."""
        lost = {
            index: mark
            for index, marks in self.marks.items()
            for mark in marks
            if mark.was_right and not mark.is_right
        }
        changes = sorted(
            (each for each in self.changes if each.drift > 0), key=lambda each: (-each.drift, each.index)
        )
        chosen = changes[:_SHOWN], ([each for each in changes if each.index in lost] or changes)[:_SHOWN]
        whole = {each.index: each for each in self._with_whole_answers([*chosen[0], *chosen[1]], sample)}
        examples = [
            Example(
                ability=mark.ability if (mark := lost.get(each.index)) else None,
                prompt=each.input,
                expected=mark.ability if mark and mark.source == "own" else None,
                before=whole[each.index].before,
                after=whole[each.index].after,
                is_lost=mark is not None,
                index=each.index,
            )
            for each in chosen[1]
        ]
        return [whole[each.index] for each in chosen[0]], examples

    def drift(self) -> tuple[float, tuple[float, float] | None]:
        """The mean, and its interval. Tokens of one passage are not independent, so passages are counted."""
        if not self.changes:
            raise LayerkeepError(NOTHING_SCORED)
        drifts, units = np.array([change.drift for change in self.changes]), np.array(self._units)
        mean = float(drifts @ units / units.sum())
        if len(drifts) < 2:
            return mean, None
        error = stats.sem((drifts - mean) * units / units.mean()) * stats.t.ppf(0.975, len(drifts) - 1)
        return mean, (max(0.0, mean - float(error)), mean + float(error))

    def accuracy(self) -> tuple[float, float] | None:
        if not self._labelled:
            return None
        before, after = (self._hits / self._labelled).tolist()
        return before, after

    def perplexity(self) -> tuple[float, float] | None:
        if not self._labelled:
            return None
        before, after = (math.exp(min(loss / self._labelled, _LARGEST_LOSS)) for loss in self._losses)
        return before, after

    def _input(self, chunk: Chunk, prediction: Prediction, row: int, from_end: int) -> str:
        if self.tokenizer is None or not isinstance(chunk.batch, Mapping) or "input_ids" not in chunk.batch:
            return f"sample {chunk.indices[row] + 1}"
        sample = {key: chunk.batch[key][row] for key in chunk.batch.keys() & {"input_ids", "attention_mask"}}
        targets = None if prediction.targets is None else prediction.targets[row]
        return self.kind.shown_input(sample, self.tokenizer, targets, from_end)
