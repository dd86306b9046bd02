"""The schedule that a profile suggests."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from layerkeep.profiling.comparison import condition_number
from layerkeep.system.text_table import number

_FLAT_KAPPA = 10
_FLAT_EFFECTIVE_KAPPA = 2
_GOOD_FIT = 0.6  # share of the variance of log s
_CLEARLY_BETTER_FIT = 0.15
_STABLE_RANKS = 0.7
_SMOOTHING = 0.5


def advise(
    eigenvalues: Mapping[str, float],
    depths: Mapping[str, int],
    kappa_eff: float | None = None,
    rank_stability: float | None = None,
) -> str:
    """Rules of thumb from a profile to a schedule.

    The thresholds follow the paper's results: no gain from weighting layers at κ = 9, gains above 20,
    and the root of the measured ratios (β = 0.5) doing better than the ratios themselves.
    """
    curved = {name: value for name, value in eigenvalues.items() if value > 0}
    if len({depths[name] for name in curved}) < 2:
        return "Fewer than two depths are curved, so a schedule has nothing to weigh. Use Uniform()."
    kappa = condition_number(curved)
    if kappa < _FLAT_KAPPA:
        sentences = [
            f"The layers are about equally fragile (κ = {number(kappa)}), so a depth schedule is unlikely "
            "to help. Use Uniform()."
        ]
    else:
        depth = np.array([depths[name] for name in curved], dtype=float)
        sentences = [_from_shape(depth, np.log(list(curved.values())))]
        if kappa_eff is not None and kappa_eff < _FLAT_EFFECTIVE_KAPPA:
            sentences.append(
                f"Coupling is strong (κ_eff = {number(kappa_eff)}), so expect a small gain at most."
            )
        sentences.append("Uniform() is hard to beat, so compare the two, each at its own best strength.")
    if rank_stability is not None and rank_stability < _STABLE_RANKS:
        sentences.append("The layers' order changes between batches: measure on more samples first.")
    return " ".join(sentences)


def _from_shape(depth: NDArray[np.float64], log_s: NDArray[np.float64]) -> str:
    def explained(fitted: NDArray[np.float64]) -> float:
        return float(1 - np.var(log_s - fitted) / np.var(log_s))

    def two_levels(after: float) -> NDArray[np.float64]:
        shallow = depth <= after
        return np.asarray(np.where(shallow, log_s[shallow].mean(), log_s[~shallow].mean()))

    slope, intercept = np.polyfit(depth, log_s, 1)
    line_fit = explained(slope * depth + intercept)
    after = max(np.unique(depth)[:-1], key=lambda cut: explained(two_levels(cut)))
    step_fit = explained(two_levels(after))
    ratio = math.exp(log_s[depth > after].mean() - log_s[depth <= after].mean())
    if step_fit >= max(_GOOD_FIT, line_fit + _CLEARLY_BETTER_FIT) and ratio < 1:
        return (
            f"Fragility drops {number(1 / ratio)}-fold after depth {after:.0f}, so a step fits. "
            f"Try Step(after={after:.0f}, weight={ratio**_SMOOTHING:.2g})."
        )
    if line_fit < _GOOD_FIT:
        return (
            "Fragility differs between layers but does not follow depth, so a depth schedule is unlikely "
            f"to help. Try Measured(beta={_SMOOTHING})."
        )
    schedule = f"Geometric(alpha={math.exp(-slope * _SMOOTHING):.3g})"
    if slope < 0:
        return f"Fragility falls with depth, so a geometric schedule fits. Try {schedule}."
    return (
        "Fragility rises with depth, so protecting shallow layers more is unlikely to help. An untrained "
        f"network or head often looks like this: if so, profile it after its first task. Else try {schedule}."
    )
