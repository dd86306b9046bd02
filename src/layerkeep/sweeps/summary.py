"""A sweep's findings in sentences, and as JSON."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, get_args

from layerkeep.curvature.text_table import number
from layerkeep.sweeps.comparison import Arm, Case, compare
from layerkeep.sweeps.fragility import forgetting_swing, fragility
from layerkeep.sweeps.jobs import Record
from layerkeep.sweeps.plan import Metric, Plan
from layerkeep.sweeps.points import Point, Split, direction, value_text

_STATUSES = ("finished", "diverged", "failed", "pending")


@dataclass(frozen=True)
class Summary:
    plan: Plan
    records: Mapping[str, Record]

    @cached_property
    def cases(self) -> list[Case]:
        return compare(self.plan, self.records)

    @property
    def metric_name(self) -> str:
        return self.plan.metric.replace("_", " ")

    @property
    def counts(self) -> dict[str, int]:
        found: Counter[str] = Counter(record.status for record in self.records.values())
        found["pending"] = len(self.plan.recipes) - len(self.records)
        return {status: found[status] for status in _STATUSES}

    @property
    def tally(self) -> str:
        return ", ".join(f"{count} {status}" for status, count in self.counts.items() if count)

    @property
    def verdict(self) -> list[str]:
        return [
            f"{case.name}: " * bool(case.name) + line for case in self.cases for line in self._verdict(case)
        ]

    @property
    def warnings(self) -> list[str]:
        return [*self._unfinished(), *self._edges(), *self._mixed_conditions(), *self._from_runs()]

    def document(self) -> dict[str, Any]:
        plan = self.plan
        return {
            "metric": plan.metric,
            "baseline": plan.baseline,
            "seeds": plan.seeds,
            "runs": self.counts,
            "verdict": self.verdict,
            "warnings": self.warnings,
            "cases": [_case_document(case) for case in self.cases],
        }

    def _verdict(self, case: Case) -> Iterator[str]:
        plan, metric = self.plan, self.metric_name
        scores = {
            arm.name: found for arm in case.arms if arm.chosen and (found := arm.chosen.spread(plan.metric))
        }
        if plan.baseline not in scores:
            yield f"No verdict: no setting of the baseline “{plan.baseline}” has its {metric} on every seed."
            return
        base = f"“{plan.baseline}” ({100 * scores[plan.baseline].mean:.1f}%)"
        compared = [arm for arm in case.arms if arm.difference]
        compared.sort(key=lambda arm: -direction(plan.metric) * scores[arm.name].mean)
        if not compared:
            yield self._alone(case, scores[plan.baseline].mean)
        for arm in compared:
            if arm.finding == "better":
                yield f"“{arm.name}” is better than {base} in {metric}: {_evidence(arm)}."
        if unclear := [arm for arm in compared if arm.finding == "no clear difference"]:
            names = ", ".join(f"“{arm.name}”" for arm in unclear)
            which = f"The best of them, “{unclear[0].name}”, is at" if len(unclear) > 1 else "It is at"
            yield f"{names}: no clear difference from {base} in {metric}. {which} {_evidence(unclear[0])}."
        for arm in compared:
            if arm.finding == "worse":
                yield f"“{arm.name}” is worse than {base} in {metric}: {_evidence(arm)}."
        for arm in case.arms:
            if arm.name not in scores:
                yield f"“{arm.name}” has no setting with its {metric} on every seed."

    def _alone(self, case: Case, score: float) -> str:
        (arm,) = (arm for arm in case.arms if arm.name == self.plan.baseline)
        setting = f", at {arm.chosen.label(arm.tuned_keys)}" if arm.chosen and arm.tuned_keys else ""
        sentence = f"The {self.metric_name} is {100 * score:.1f}%{setting}."
        if found := fragility(case):
            sentence += f" κ is {number(found.kappa.mean)}, and {found.dominant} is the most fragile layer."
        return sentence

    def _unfinished(self) -> Iterator[str]:
        counts = self.counts
        if counts["pending"]:
            yield f"{_runs(counts['pending'])} yet to train, so the verdict may change. Repeat the sweep."
        if counts["diverged"]:
            yield f"{_runs(counts['diverged'])} diverged. A setting is chosen only if all its seeds finished."
        failures = Counter(record.message for record in self.records.values() if record.status == "failed")
        for message, count in failures.items():
            yield f"{_runs(count)} failed, to be tried again when the sweep is repeated: {message}"

    def _edges(self) -> Iterator[str]:
        for case in self.cases:
            for arm in case.arms:
                for edge in arm.edges:
                    yield (
                        f"{case.name}: "
                        * bool(case.name)
                        + f"The best {edge.key} of “{arm.name}”, {value_text(edge.value)}, is on the edge of "
                        f"its grid. Add {'higher' if edge.side == 'highest' else 'lower'} values."
                    )

    def _mixed_conditions(self) -> Iterator[str]:
        seen: dict[tuple[str, str], set[object]] = defaultdict(set)
        for name, record in self.records.items():
            if record.status != "finished":
                continue
            recipe = self.plan.recipes[name]
            seen["copies of the data", json.dumps(recipe.data.model_dump())].add(record.data_checksum)
            seen["pretrained weights", json.dumps(recipe.model.model_dump())].add(record.backbone_checksum)
            for key in ("layerkeep", "torch"):
                seen[f"versions of {key}", ""].add(record.environment.get(key))
        for what in dict.fromkeys(what for (what, _), values in seen.items() if len(values) > 1):
            yield f"The runs used different {what}, so they may not be comparable. Sweep into a new folder."

    def _from_runs(self) -> Iterator[str]:
        yield from dict.fromkeys(warning for record in self.records.values() for warning in record.warnings)


def _evidence(arm: Arm) -> str:
    assert arm.difference is not None
    difference, seeds = arm.difference, len(arm.difference.values)
    points = f"{100 * difference.mean:+z.1f} points"
    if difference.interval is None or arm.adjusted_p is None:
        return f"{points}, which {'one seed' if seeds == 1 else 'seeds that agree exactly'} cannot test"
    low, high = (100 * end for end in difference.interval)
    p = f"{'p' if arm.adjusted_p == difference.p else 'adjusted p'} = {arm.adjusted_p:.2g}"
    return f"{points} over {seeds} seeds (95% interval {low:+.1f} to {high:+.1f}, {p})"


def _runs(count: int) -> str:
    return "1 run" if count == 1 else f"{count} runs"


def _case_document(case: Case) -> dict[str, Any]:
    found, swing = fragility(case), forgetting_swing(case)
    return {
        "name": case.name,
        "kappa": asdict(found.kappa) if found else None,
        "forgetting_swing": asdict(swing.gap) if swing else None,
        "arms": [_arm_document(arm) for arm in case.arms],
    }


def _arm_document(arm: Arm) -> dict[str, Any]:
    return {
        "name": arm.name,
        "finding": arm.finding,
        "chosen": _point_document(arm.chosen) if arm.chosen else None,
        "difference": asdict(arm.difference) | {"adjusted_p": arm.adjusted_p} if arm.difference else None,
        "edges": [edge.key for edge in arm.edges],
        "settings": [_point_document(point) for point in arm.points],
    }


def _point_document(point: Point) -> dict[str, Any]:
    def metrics(split: Split) -> dict[str, Any]:
        spreads = {metric: point.spread(metric, split) for metric in get_args(Metric)}
        return {metric: asdict(found) if found else None for metric, found in spreads.items()}

    runs = {"values": point.values, "runs": point.setting.runs, "statuses": point.statuses}
    return runs | {split: metrics(split) for split in get_args(Split)}
