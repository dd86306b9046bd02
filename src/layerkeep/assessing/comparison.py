"""Two models' predictions on the same inputs, compared sample by sample and over all of their outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from layerkeep.assessing.audit_result import Change
from layerkeep.assessing.inputs import NOTHING_SCORED
from layerkeep.calling.likelihoods import Bernoulli, Categorical
from layerkeep.calling.objective import Objective
from layerkeep.calling.prediction import Prediction
from layerkeep.calling.reference import Reference
from layerkeep.calling.sampling import Chunk
from layerkeep.system.errors import LayerkeepError

_LARGEST_LOSS = 700.0  # whose exponential is finite


@dataclass
class SideBySide:
    before: Objective
    after: Objective
    tokenizer: Any
    classes: Sequence[str] | None
    changes: list[Change] = field(default_factory=list)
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
            predictions = (self._likeliest(each, each.scored.rows[own[worst]]) for each in (old, new))
            self.changes.append(Change(int(chunk.indices[owner]), *shown, *predictions))
            self._units.append(len(own))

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
        if not self._labelled or self.before.likelihood == "causal-lm":
            return None
        before, after = (self._hits / self._labelled).tolist()
        return before, after

    def perplexity(self) -> tuple[float, float] | None:
        if not self._labelled or self.before.likelihood != "causal-lm":
            return None
        before, after = (math.exp(min(loss / self._labelled, _LARGEST_LOSS)) for loss in self._losses)
        return before, after

    def _input(self, chunk: Chunk, prediction: Prediction, row: int, from_end: int) -> str:
        """A language model's ends before the scored token that is `from_end` from the last."""
        tokens = chunk.batch.get("input_ids") if isinstance(chunk.batch, Mapping) else None
        if self.tokenizer is None or tokens is None:
            return f"sample {chunk.indices[row] + 1}"
        mask = chunk.batch.get("attention_mask")
        is_shown = torch.ones_like(tokens[row]).bool() if mask is None else mask[row].bool().clone()
        if prediction.likelihood != "causal-lm":
            return str(self.tokenizer.decode(tokens[row][is_shown], skip_special_tokens=True))
        is_scored = is_shown & (prediction.targets[row].to(tokens.device) >= 0)
        is_shown[int(is_scored.nonzero()[-from_end]) :] = False
        return str(self.tokenizer.decode(tokens[row][is_shown]))

    def _likeliest(self, prediction: Prediction, outputs: Tensor) -> str:
        if not isinstance(prediction.family, Categorical | Bernoulli):
            return ", ".join(f"{value:.3g}" for value in outputs[:3].tolist())
        chances = outputs.sigmoid() if isinstance(prediction.family, Bernoulli) else outputs.softmax(0)
        best = int(chances.argmax())
        if self.classes and best < len(self.classes):
            name = self.classes[best]
        elif self.tokenizer is not None and prediction.likelihood.endswith("-lm"):
            name = repr(self.tokenizer.decode([best]))
        else:
            name = str(best)
        return f"{name} ({chances[best]:.0%})"
