"""`layerkeep.compare_profiles`: how far several profiles of the same layers agree."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Protocol

from layerkeep.system.errors import LayerkeepError
from layerkeep.system.text_table import finite_or_none, number, table


class HasEigenvalues(Protocol):
    """As a `Profile` has."""

    @property
    def eigenvalues(self) -> Mapping[str, float]: ...


def condition_number(eigenvalues: Mapping[str, float]) -> float:
    positive = [value for value in eigenvalues.values() if value > 0]
    return max(positive) / min(positive) if positive else math.nan


@dataclass(frozen=True, repr=False)
class Comparison:
    """Profiles side by side: of calibration batches, of task boundaries, or before and after training."""

    eigenvalues: dict[str, dict[str, float]]
    """{profile's label: {layer: s}}"""

    @property
    def spread(self) -> dict[str, float]:
        """Each layer's standard deviation over its mean, among the profiles that have and reach it."""
        spread = {}
        for layer in self._layers():
            values = [found[layer] for found in self.eigenvalues.values() if found.get(layer)]
            if len(values) > 1 and (mean := statistics.fmean(values)):
                spread[layer] = statistics.stdev(values) / abs(mean)
        return spread

    @property
    def rank_correlations(self) -> dict[tuple[str, str], float]:
        """Spearman's correlation of each pair of profiles, over the layers that both reach."""
        return {
            (one, other): _rank_correlation(self.eigenvalues[one], self.eigenvalues[other])
            for one, other in combinations(self.eigenvalues, 2)
        }

    @property
    def rank_stability(self) -> float:
        """The mean of `rank_correlations`: 1 if all order the layers alike, NaN if none is defined."""
        defined = [value for value in self.rank_correlations.values() if not math.isnan(value)]
        return statistics.fmean(defined) if defined else math.nan

    def to_dict(self) -> dict[str, Any]:
        """All figures, ready for JSON."""
        return {
            "eigenvalues": self.eigenvalues,
            "kappa": {label: finite_or_none(condition_number(s)) for label, s in self.eigenvalues.items()},
            "spread": self.spread,
            "rank_correlations": [
                {"profiles": list(pair), "correlation": finite_or_none(value)}
                for pair, value in self.rank_correlations.items()
            ],
            "rank_stability": finite_or_none(self.rank_stability),
        }

    def __repr__(self) -> str:
        spread, columns = self.spread, self.eigenvalues.values()
        rows = [
            [layer]
            + [number(found[layer]) if layer in found else "" for found in columns]
            + [f"{spread[layer]:.0%}" if layer in spread else ""]
            for layer in self._layers()
        ]
        rows.append(["κ", *(number(condition_number(found)) for found in columns), ""])
        rows.append(["dominant", *(max(found, key=found.__getitem__) for found in columns), ""])
        footer = f"Rank stability (mean Spearman correlation): {number(self.rank_stability)}"
        return f"{table(['layer', *self.eigenvalues, 'spread'], rows)}\n\n{footer}"

    def _layers(self) -> list[str]:
        return list(dict.fromkeys(layer for found in self.eigenvalues.values() for layer in found))


def compare_profiles(profiles: Mapping[str, HasEigenvalues | Mapping[str, float]]) -> Comparison:
    """The spread and rank stability of s across labelled profiles, or across their `eigenvalues`.

    Examples:
        The two profiles order the layers alike, though `head` varies more between them than `stem` does.

        >>> comparison = compare_profiles(
        ...     {"before": {"stem": 9.0, "head": 1.0}, "after": {"stem": 11.0, "head": 3.0}}
        ... )
        >>> round(comparison.rank_stability, 2)
        1.0
        >>> {layer: round(spread, 2) for layer, spread in comparison.spread.items()}
        {'stem': 0.14, 'head': 0.71}
    """
    if not isinstance(profiles, Mapping) or len(profiles) < 2:
        raise LayerkeepError("Give at least two profiles to compare, as {label: profile}.")
    eigenvalues = {
        str(label): dict(found if isinstance(found, Mapping) else found.eigenvalues)
        for label, found in profiles.items()
    }
    if not set.intersection(*map(set, eigenvalues.values())):
        raise LayerkeepError("The profiles share no layer. Measure one architecture, with the same layers=.")
    return Comparison(eigenvalues)


def _rank_correlation(one: Mapping[str, float], other: Mapping[str, float]) -> float:
    from scipy.stats import spearmanr  # slow to import

    shared = [layer for layer in one if one[layer] and other.get(layer)]
    first, second = [one[layer] for layer in shared], [other[layer] for layer in shared]
    if min(len(set(first)), len(set(second))) < 2:
        return math.nan
    return float(spearmanr(first, second).statistic)
