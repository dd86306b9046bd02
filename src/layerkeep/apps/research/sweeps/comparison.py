"""Each arm at the setting that validation data chose, against the baseline on test data.

A case also has the two figures that the paper relates to each other: κ and the forgetting swing.
"""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from layerkeep.apps.research.runs.recipe import GeometricSchedule
from layerkeep.apps.research.runs.recipe_file import fingerprint, override
from layerkeep.apps.research.runs.results import Profiles, first_trained
from layerkeep.apps.research.sweeps.edges import Edge, edges
from layerkeep.apps.research.sweeps.jobs import Record
from layerkeep.apps.research.sweeps.plan import Plan, varying_keys
from layerkeep.apps.research.sweeps.points import (
    LEVEL,
    Difference,
    Point,
    Spread,
    best,
    direction,
    holm,
    paired_difference,
    spread,
)

Finding = Literal["baseline", "better", "worse", "no clear difference", "untested", "no result"]


@dataclass(frozen=True)
class Fragility:
    """From the first profile of a trained model, or else of the untrained one."""

    learned: int
    kappa: Spread
    dominant: str


@dataclass(frozen=True)
class Swing:
    """The largest gap in forgetting, over the strengths, between the lowest and the highest α."""

    alphas: tuple[float, float]
    gap: Spread


def fragility(by_seed: list[Profiles]) -> Fragility | None:
    learned = first_trained(by_seed[0])
    profiles = [each[learned] for each in by_seed]
    if any(each["kappa"] is None for each in profiles):
        return None
    dominant = statistics.mode(max(each["eigenvalues"], key=each["eigenvalues"].get) for each in profiles)
    return Fragility(learned, spread([each["kappa"] for each in profiles]), dominant)


def forgetting_swing(points: list[Point]) -> Swing | None:
    """None unless those two α were run with all else equal."""
    by_rest: dict[str, dict[float, Spread]] = defaultdict(dict)
    alphas = set()
    for point in points:
        schedule = point.recipe.protection.schedule if point.recipe.protection else None
        if isinstance(schedule, GeometricSchedule):
            alphas.add(schedule.alpha)
            if forgetting := point.spread("forgetting"):
                rest = fingerprint(override(point.recipe, {"protection.schedule": None}))
                by_rest[rest][schedule.alpha] = forgetting
    if len(alphas) < 2:
        return None
    low, high = min(alphas), max(alphas)
    gaps = [
        spread([one - other for one, other in zip(found[high].values, found[low].values, strict=True)])
        for found in by_rest.values()
        if low in found and high in found
    ]
    return Swing((low, high), max(gaps, key=lambda gap: abs(gap.mean))) if gaps else None


@dataclass
class Arm:
    name: str
    points: list[Point]
    chosen: Point | None
    edges: list[Edge]
    score: Spread | None
    """The chosen setting's metric on test data."""
    finding: Finding = "no result"
    difference: Difference | None = None
    """Its metric minus the baseline's."""
    adjusted_p: float | None = None

    @property
    def tuned_keys(self) -> list[str]:
        return varying_keys(point.setting for point in self.points)


@dataclass(frozen=True)
class Case:
    """One comparison. A sweep without cases has one, with an empty name."""

    name: str
    arms: list[Arm]

    @property
    def points(self) -> list[Point]:
        return [point for arm in self.arms for point in arm.points]

    @property
    def profiles_by_seed(self) -> list[Profiles]:
        """Those of the first chosen setting that has any."""
        chosen = [arm.chosen for arm in self.arms if arm.chosen and arm.chosen.results[0].profiles]
        return [results.profiles for results in chosen[0].results] if chosen else []

    @cached_property
    def fragility(self) -> Fragility | None:
        return fragility(self.profiles_by_seed) if self.profiles_by_seed else None

    @cached_property
    def swing(self) -> Swing | None:
        return forgetting_swing(self.points)


def compare(plan: Plan, records: Mapping[str, Record]) -> list[Case]:
    grouped: dict[str, dict[str, list[Point]]] = {}
    for setting in plan.settings:
        own = [records.get(name) for name in setting.kept_runs]
        results = [record.history.results() for record in own if record and record.history]
        statuses: list[str] = [record.status if record else "pending" for record in own]
        statuses += ["dropped"] * (len(setting.runs) - len(own))
        point = Point(setting, plan.recipes[setting.runs[0]], statuses, results)
        grouped.setdefault(setting.case, {}).setdefault(setting.arm, []).append(point)
    return [
        Case(case, _against_baseline([_arm(*each, plan.metric) for each in arms.items()], plan))
        for case, arms in grouped.items()
    ]


def _arm(name: str, points: list[Point], metric: str) -> Arm:
    chosen = points[0] if len(points) == 1 and points[0].is_complete else best(points, metric)
    if chosen is None:
        return Arm(name, points, None, [], None)
    found = edges(chosen.setting, [point.setting for point in points])
    return Arm(name, points, chosen, list(found), chosen.spread(metric))


def _against_baseline(arms: list[Arm], plan: Plan) -> list[Arm]:
    """Fill in each arm's finding."""
    baseline = next((arm for arm in arms if arm.name == plan.baseline), None)
    if baseline is None or baseline.score is None:
        return arms
    baseline.finding = "baseline"
    for arm in arms:
        if arm.score and arm is not baseline:
            arm.difference = paired_difference(arm.score.values, baseline.score.values)
    for arm, p in zip(
        arms, holm([arm.difference.p if arm.difference else None for arm in arms]), strict=True
    ):
        arm.adjusted_p = p
        if arm.difference and p is not None and p < LEVEL:
            arm.finding = "better" if direction(plan.metric) * arm.difference.mean > 0 else "worse"
        elif arm.difference:
            arm.finding = "untested" if p is None else "no clear difference"
    return arms
