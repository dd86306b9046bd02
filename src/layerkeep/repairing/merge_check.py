"""How closely a merge follows each tuning, on inputs that took no part in making it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layerkeep.assessing.inputs import NOTHING_SCORED
from layerkeep.calling.batches import Batch, batch_size, leaves
from layerkeep.calling.likelihoods import Bernoulli, Categorical
from layerkeep.calling.measuring import measuring
from layerkeep.calling.objective import Forward, Objective
from layerkeep.calling.outputs import are_unit_vectors
from layerkeep.calling.prediction import Prediction, working_dtype
from layerkeep.calling.sampling import Sample
from layerkeep.kinds import objective_of
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.text_table import number, table

_HELD_OUT_SHARE = 1 / 5


def with_held_out(fitted: int) -> int:
    """How many samples to draw, so that this many are left to fit on."""
    return int(fitted / (1 - _HELD_OUT_SHARE))


class Closeness(NamedTuple):
    drift: float
    """The mean KL divergence from the tuning's predictions."""
    agreement: float | None
    """The share of the tuning's likeliest answers that stay. None for values and vectors."""


class Task:
    """A tuning with its inputs. Labels are not read, but for the positions that they score in a text."""

    def __init__(self, objective: Objective, sample: Sample, forward: Forward | None) -> None:
        self.objective, self._forward = objective, forward
        count = int(_HELD_OUT_SHARE * sample.size)
        self.fitted, self.is_held_out = sample.part(0, sample.size - count), count > 0
        self.checked = sample.part(sample.size - count, sample.size) if count else sample
        self.likelihood = self._inferred_likelihood()

    def closeness(self, merged: nn.Module) -> Closeness:
        objectives = [
            objective_of(model, self._forward, self.likelihood) for model in (self.objective.model, merged)
        ]
        total, agreed, units = 0.0, 0, 0
        with measuring(self.objective.model), measuring(merged), torch.no_grad():
            for chunk in self.checked:
                own, other = (self._rows(each.predict(chunk.batch), chunk.batch) for each in objectives)
                family = objectives[0].family
                total, units = total + family.divergence(own, other).sum().item(), units + len(own)
                agreed += int((self._answers(own) == self._answers(other)).all(1).sum())
        if not units:
            raise LayerkeepError(NOTHING_SCORED)
        has_answers = isinstance(objectives[0].family, Categorical | Bernoulli)
        return Closeness(max(0.0, total / units), agreed / units if has_answers else None)

    def _answers(self, rows: Tensor) -> Tensor:
        return rows > 0 if self.likelihood == "bernoulli" else rows.argmax(1, keepdim=True)

    def _inferred_likelihood(self) -> str:
        """Where nothing tells it, a row for each sample is read as logits, and anything else as values."""
        batch = self.checked.first(1).batch
        with measuring(self.objective.model), torch.no_grad():
            if self.objective.has_likelihood(batch):
                return str(self.objective.likelihood)
            try:
                outputs = self.objective.predict(batch).outputs
            except LayerkeepError:  # no logits
                return "gaussian"
        if are_unit_vectors(outputs):
            return "cosine"
        return "categorical" if outputs.ndim == 2 and outputs.shape[1] > 1 else "gaussian"

    def _rows(self, prediction: Prediction, batch: Batch) -> Tensor:
        if self.likelihood == "gaussian":
            parts = [part for part in leaves(prediction.result) if isinstance(part, Tensor) and part.ndim]
            rows = torch.cat([part.flatten().to(working_dtype(part.dtype)) for part in parts])
            return rows.view(batch_size(batch), -1)
        is_by_token = self.likelihood.endswith("-lm")
        return (prediction if is_by_token else replace(prediction, targets=None)).scored.rows


@dataclass(frozen=True, repr=False)
class MergeReport:
    """The two ways to merge that were tried, on each task. Printing it gives a table."""

    tasks: list[Task]
    results: dict[str, list[Closeness]]
    """For "solve" and "average", by task."""

    @property
    def method(self) -> str:
        """The one with less drift over all the tasks."""
        return min(self.results, key=lambda name: sum(result.drift for result in self.results[name]))

    def to_dict(self) -> dict[str, Any]:
        tasks = [
            {"samples": task.checked.size, "held_out": task.is_held_out, "likelihood": task.likelihood}
            | self.results[self.method][place]._asdict()
            | {name: results[place]._asdict() for name, results in self.results.items()}
            for place, task in enumerate(self.tasks)
        ]
        return {"method": self.method, "tasks": tasks}

    def __repr__(self) -> str:
        rows = [
            [
                f"tuning {place + 1}",
                f"{task.checked.size}" + ", not held out" * (not task.is_held_out),
                name,
                number(results[place].drift),
                "-" if (share := results[place].agreement) is None else f"{share:.1%}",
                "chosen" * (name == self.method),
            ]
            for place, task in enumerate(self.tasks)
            for name, results in self.results.items()
        ]
        shown = table(["task", "samples", "method", "drift", "same answers", ""], rows)
        return f"{shown}\n\nThe drift is from each tuning's own predictions ({self.tasks[0].likelihood})."
