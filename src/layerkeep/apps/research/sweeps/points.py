"""A setting with what its runs measured: means over seeds, and differences paired by seed."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from layerkeep.apps.research.runs.recipe import Recipe
from layerkeep.apps.research.runs.results import Results
from layerkeep.apps.research.sweeps.plan import Setting, label

LEVEL = 0.05
ROUNDING = 1e-12
Split = Literal["test", "validation"]


@dataclass(frozen=True)
class Spread:
    mean: float
    std: float | None
    """The sample standard deviation; None for one seed."""
    values: tuple[float, ...]


@dataclass(frozen=True)
class Difference:
    """The 95% interval and the two-sided p of a paired t-test are None where there is no test."""

    mean: float
    interval: tuple[float, float] | None
    p: float | None
    values: tuple[float, ...]


def spread(values: Sequence[float]) -> Spread:
    std = statistics.stdev(values) if len(values) > 1 else None
    return Spread(statistics.fmean(values), std, tuple(values))


def paired_difference(ours: Sequence[float], theirs: Sequence[float]) -> Difference:
    found = spread([one - other for one, other in zip(ours, theirs, strict=True)])
    # Accuracies are counts, so a few seeds can agree exactly by chance. That is no proof of no noise.
    if found.std is None or found.std < ROUNDING:
        return Difference(found.mean, None, None, found.values)
    from scipy import stats  # here, so that a sweep's workers start without it

    test = stats.ttest_rel(ours, theirs)
    low, high = map(float, test.confidence_interval(1 - LEVEL))
    return Difference(found.mean, (low, high), float(test.pvalue), found.values)


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Holm's (1979) adjustment: the chance of any false finding among them stays under the level.

    SciPy has only corrections of the false discovery rate, which allow more.
    """
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p, index) in enumerate(ranked):
        adjusted[index] = highest = max(highest, min(1.0, (len(ranked) - rank) * p))
    return adjusted


@dataclass(frozen=True, eq=False)
class Point:
    setting: Setting
    recipe: Recipe
    statuses: list[str]
    """By seed: a record's status, "pending" or "dropped"."""
    results: list[Results]
    """Of the finished runs."""

    @property
    def is_complete(self) -> bool:
        return len(self.results) == len(self.statuses)

    @property
    def values(self) -> dict[str, Any]:
        return self.setting.values

    def spread(self, metric: str, split: Split = "test") -> Spread | None:
        """None unless every seed has a value: a mean over the survivors would flatter the setting."""
        values = [getattr(getattr(each, split), metric, None) for each in self.results]
        found = [value for value in values if value is not None]
        return spread(found) if len(found) == len(self.statuses) else None

    def label(self, keys: Iterable[str]) -> str:
        return label(self.values, keys)


def best(points: Iterable[Point], metric: str) -> Point | None:
    """On validation data alone. Of equals, the first."""
    scored = {point: found.mean for point in points if (found := point.spread(metric, "validation"))}
    return max(scored, key=lambda point: direction(metric) * scored[point], default=None)


def direction(metric: str) -> int:
    return -1 if metric == "forgetting" else 1
