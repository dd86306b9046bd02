"""What a run measures: the accuracy matrix, and the metrics that docs/reference/recipes.md defines."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pydantic import BaseModel, Field

Row = list[float | None]
Profiles = dict[int, dict[str, Any]]
"""What `Profile.to_dict` gave, by the number of tasks learned then."""


class Scores(BaseModel, frozen=True):
    """The metrics on one split, as fractions. None marks what is undefined or was not measured.

    `accuracy_matrix[t][i]` is the accuracy on task i after task t.
    """

    average_accuracy: float
    forgetting: float | None
    backward_transfer: float | None
    forward_transfer: float | None
    learning_accuracy: float | None
    last_accuracy: float
    incremental_accuracy: float | None
    accuracy_matrix: list[Row]

    def metrics(self) -> dict[str, float]:
        """Those that have a value."""
        return self.model_dump(exclude={"accuracy_matrix"}, exclude_none=True)


def score(matrix: Sequence[Row], sizes: Sequence[int], untrained: Row | None = None) -> Scores:
    """`sizes` counts the samples of each task, and `untrained` is the row before any training.

    A run in progress gives the rows so far. Joint training fills only the last row.
    """
    last = len(matrix) - 1
    # Entry [t][i] for i ≤ t. An accuracy from before a task was learned is nothing to forget.
    seen = [[value for value in row[: t + 1] if value is not None] for t, row in enumerate(matrix)]
    final = seen[last]
    in_turn = all(len(row) == t + 1 for t, row in enumerate(seen))
    earlier = range(last) if in_turn else range(0)
    gains = [(matrix[i - 1][i], untrained[i]) for i in range(1, last + 1)] if untrained else []

    def pooled(row: list[float]) -> float:
        return fmean(row, sizes[: len(row)])

    return Scores(
        average_accuracy=fmean(final),
        forgetting=_mean([max(seen[t][i] for t in range(i, last)) - final[i] for i in earlier]),
        backward_transfer=_mean([final[i] - seen[i][i] for i in earlier]),
        forward_transfer=_mean(
            [ahead - base for ahead, base in gains if ahead is not None and base is not None]
        ),
        learning_accuracy=fmean(row[-1] for row in seen) if in_turn else None,
        last_accuracy=pooled(final),
        incremental_accuracy=fmean(pooled(row) for row in seen) if in_turn else None,
        accuracy_matrix=list(matrix),
    )


def _mean(values: list[float]) -> float | None:
    return fmean(values) if values else None


def first_trained(profiles: Profiles) -> int:
    """The key of the first profile of a trained model, or else that of the untrained one."""
    return min(profiles, key=lambda learned: (learned == 0, learned))


class Seconds(BaseModel):
    """Wall-clock time, summed over the tasks. `training` includes the protection of each step."""

    training: float = 0.0
    consolidation: float = 0.0
    evaluation: float = 0.0

    @property
    def total(self) -> float:
        return self.training + self.consolidation + self.evaluation


class Results(BaseModel, frozen=True):
    """Choose settings on `validation`, which is None without such a split, and report `test`."""

    test: Scores
    validation: Scores | None
    seconds: Seconds
    profiles: Profiles = {}

    def by_metric(self) -> dict[str, list[float | None]]:
        """By each metric's name in words, its value on test data and on any validation data."""
        splits = list(filter(None, (self.test, self.validation)))
        return {key.replace("_", " "): [getattr(each, key) for each in splits] for key in self.test.metrics()}

    def document(self) -> dict[str, Any]:
        """The content of results.json, with the test metrics at the top level."""
        return self.test.model_dump() | self.model_dump(mode="json", exclude={"test"})


class Accuracies(BaseModel):
    """The rows of one split's accuracy matrix so far."""

    sizes: list[int]
    untrained: Row | None = None
    rows: list[Row] = []

    def scores(self) -> Scores:
        return score(self.rows, self.sizes, self.untrained)


class History(BaseModel):
    test: Accuracies
    validation: Accuracies | None
    seconds: Seconds = Field(default_factory=Seconds)
    profiles: Profiles = {}

    @property
    def learned(self) -> int:
        """The number of finished tasks."""
        return len(self.test.rows)

    def results(self) -> Results:
        validation = self.validation.scores() if self.validation else None
        seconds, profiles = self.seconds.model_copy(), dict(self.profiles)
        return Results(test=self.test.scores(), validation=validation, seconds=seconds, profiles=profiles)
