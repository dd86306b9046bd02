"""Paired differences between the recorded arms, and what each says about a claim."""

import statistics
from collections.abc import Sequence

import ledger
import sweeps
from regimes import MANY_SEEDS, SCHEDULES, SEEDS

from layerkeep.apps.research.sweeps.points import Difference, paired_difference
from layerkeep.profiling.comparison import condition_number

# In points of accuracy. It stands in where the paper claims a gain, or none, without giving a size.
SIZE_THAT_MATTERS = 2.0
PRETRAINED_CLASSIFIERS = ("resnet", "vit", "minilm")


def runs(regime: str, method: str, schedule: str = "uniform", seeds: Sequence[int] = SEEDS) -> list[dict]:
    """One for each test seed, at the strength that the pilot chose."""
    is_tuned = method in SCHEDULES or method == "replay"
    strength = ledger.chosen_strength(regime, method, schedule) if is_tuned else None
    return runs_at(regime, method, schedule, strength, seeds)


def runs_at(
    regime: str, method: str, schedule: str, strength: float | None, seeds: Sequence[int] = SEEDS
) -> list[dict]:
    key = {"regime": regime, "method": method, "schedule": schedule, "strength": strength}
    return [ledger.select(seed=seed, **key)[0] for seed in seeds]


def column(records: list[dict], key: str = "score") -> list[float]:
    return [record[key] for record in records]


def mean(records: list[dict], key: str = "score") -> float:
    return statistics.fmean(column(records, key))


def lead(ours: list[dict], theirs: list[dict], key: str = "score") -> Difference:
    return paired_difference(column(ours, key), column(theirs, key))


def gain(regime: str, method: str, schedule: str) -> Difference:
    return lead(runs(regime, method, schedule), runs(regime, method))


def pooled_gain(method: str, schedule: str) -> Difference:
    """Of each seed's mean over the pretrained classifiers."""
    by_seed = zip(*(gain(regime, method, schedule).values for regime in PRETRAINED_CLASSIFIERS), strict=True)
    return paired_difference(list(map(statistics.fmean, by_seed)), [0.0] * len(SEEDS))


def kappa(regime: str) -> float:
    """Without the old task's head, which the new task does not move."""
    profiles = [
        {layer: value for layer, value in found.items() if not layer.startswith("head")}
        for found in column(runs(regime, "start"), "eigenvalues")
    ]
    return statistics.geometric_mean(map(condition_number, profiles))


def losses_at_equal_drift(regime: str) -> tuple[list[float], list[float]]:
    """By seed, the new loss under uniform L2 at its best strength, and under λ ∝ s at the same drift."""
    uniform = runs(regime, "l2")
    weighted = [ledger.select(regime=regime, seed=seed, method="l2", schedule="β = 1") for seed in SEEDS]
    return column(uniform, "new_loss"), list(map(ledger.loss_at_drift, weighted, column(uniform, "drift")))


def loss_saved(regime: str) -> Difference:
    return paired_difference(*losses_at_equal_drift(regime))


def swing(regime: str) -> Difference:
    """How many more points the old task loses at α = 8 than at α = 1/4, at one strength."""
    strength = ledger.chosen_strength(regime, "fisher", "uniform")
    extremes = (runs_at(regime, "fisher", name, strength, MANY_SEEDS) for name in ("α = 1/4", "α = 8"))
    return lead(*extremes, "old_accuracy")


def arms_of(recipe: str) -> dict[str, dict]:
    return sweeps.recorded(recipe)["cases"][""]["arms"]


def arm_lead(recipe: str, ours: str, theirs: str) -> Difference:
    arms = arms_of(recipe)
    return paired_difference(arms[ours]["scores"], arms[theirs]["scores"])


def text(difference: Difference, digits: int = 1) -> str:
    def signed(value: float) -> str:
        return f"{value:+.{digits}f}".replace("-", "−")

    if difference.interval is None:
        return f"{signed(difference.mean)} on every seed"
    return f"{signed(difference.mean)} ({' to '.join(map(signed, difference.interval))})"


def ends(difference: Difference) -> tuple[float, float]:
    return difference.interval or (difference.mean, difference.mean)


def verdict_on_gain(difference: Difference, claimed: float | None = None) -> str:
    """A negative `claimed` is a claimed loss."""
    low, high = sorted(end / (claimed or SIZE_THAT_MATTERS) for end in ends(difference))
    if low > 0:
        return "**reproduced**" if high >= 1 else "**reproduced**, but smaller"
    if high >= 1:
        return "open"
    return "**not reproduced**" if claimed else f"**no gain of {SIZE_THAT_MATTERS:.0f} points**"


def verdict_on_no_gain(difference: Difference) -> str:
    low, high = ends(difference)
    if high < SIZE_THAT_MATTERS:
        return "**reproduced**"
    return "**not reproduced**" if low > 0 else "open"


def verdict_on_fact(holds: bool) -> str:
    return "**reproduced**" if holds else "**not reproduced**"
