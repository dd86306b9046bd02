"""A sweep's findings in sentences, and as JSON."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, get_args

from layerkeep.apps.research.sweeps.comparison import Arm, Case, compare
from layerkeep.apps.research.sweeps.jobs import Record
from layerkeep.apps.research.sweeps.plan import Metric, Plan, value_text
from layerkeep.apps.research.sweeps.points import Point, Split, direction
from layerkeep.system.text_table import number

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
        dropped = len(self.plan.dropped_runs)
        found["pending"] = len(self.plan.recipes) - len(self.records) - dropped
        counts = {status: found[status] for status in _STATUSES}
        return counts if self.plan.drop is None else counts | {"dropped": dropped}

    @property
    def tally(self) -> str:
        return ", ".join(f"{count} {status}" for status, count in self.counts.items() if count)

    @cached_property
    def verdict(self) -> list[str]:
        return [_in_case(case, line) for case in self.cases for line in self._verdict(case)]

    @cached_property
    def warnings(self) -> list[str]:
        from_runs = dict.fromkeys(warning for record in self.records.values() for warning in record.warnings)
        return [*self._unfinished(), *self._edges(), *self._mixed_conditions(), *from_runs]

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
        metric = self.metric_name
        (baseline,) = (arm for arm in case.arms if arm.name == self.plan.baseline)
        if baseline.score is None:
            yield f"No verdict: no setting of the baseline “{baseline.name}” has its {metric} on every seed."
            return
        base = f"“{baseline.name}” ({100 * baseline.score.mean:.1f}%)"
        gains = {
            arm.name: direction(self.plan.metric) * arm.difference.mean for arm in case.arms if arm.difference
        }
        compared = sorted((arm for arm in case.arms if arm.name in gains), key=lambda arm: -gains[arm.name])
        if not compared:
            yield f"The {metric} is {100 * baseline.score.mean:.1f}%{_setting(baseline)}.{_kappa(case)}"
        for finding in ("better", "no clear difference", "untested", "worse"):
            arms = [arm for arm in compared if arm.finding == finding]
            if finding in ("better", "worse"):
                yield from (f"“{a.name}” is {finding} than {base} in {metric}: {_evidence(a)}." for a in arms)
            elif arms:
                names = ", ".join(f"“{arm.name}”" for arm in arms)
                relation = "untested against" if finding == "untested" else "no clear difference from"
                which = f"The best of them, “{arms[0].name}”," if len(arms) > 1 else "It"
                yield f"{names}: {relation} {base} in {metric}. {which} is at {_evidence(arms[0])}."
        for arm in case.arms:
            if arm.score is None:
                yield f"“{arm.name}” has no setting with its {metric} on every seed."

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
                    best = f"The best {edge.key} of “{arm.name}”, {value_text(edge.value)},"
                    further = "higher" if edge.side == "highest" else "lower"
                    yield _in_case(case, f"{best} is on the edge of its grid. Add {further} values.")

    def _mixed_conditions(self) -> Iterator[str]:
        seen: dict[tuple[str, str], set[object]] = defaultdict(set)
        for name, record in self.records.items():
            if record.status != "finished":
                continue
            recipe = self.plan.recipes[name]
            seen["copies of the data", json.dumps(recipe.data.model_dump())].add(record.data_checksum)
            seen["pretrained weights", json.dumps(recipe.model.model_dump())].add(record.backbone_checksum)
            for what, value in record.arithmetic.items():
                seen[what, ""].add(value)
        for what in dict.fromkeys(what for (what, _), values in seen.items() if len(values) > 1):
            yield f"The runs used different {what}, so they may not be comparable. Sweep into a new folder."


def _in_case(case: Case, sentence: str) -> str:
    return f"{case.name}: {sentence}" if case.name else sentence


def _setting(arm: Arm) -> str:
    return f", at {arm.chosen.label(arm.tuned_keys)}" if arm.chosen and arm.tuned_keys else ""


def _kappa(case: Case) -> str:
    if not (found := case.fragility):
        return ""
    return f" κ is {number(found.kappa.mean)}, and {found.dominant} is the most fragile layer."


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
    return {
        "name": case.name,
        "fragility": _fields(case.fragility),
        "forgetting_swing": _fields(case.swing),
        "arms": [_arm_document(arm) for arm in case.arms],
    }


def _arm_document(arm: Arm) -> dict[str, Any]:
    return {
        "name": arm.name,
        "finding": arm.finding,
        "chosen": _point_document(arm.chosen) if arm.chosen else None,
        "difference": asdict(arm.difference) | {"adjusted_p": arm.adjusted_p} if arm.difference else None,
        "edges": [asdict(edge) for edge in arm.edges],
        "settings": [_point_document(point) for point in arm.points],
    }


def _point_document(point: Point) -> dict[str, Any]:
    def metrics(split: Split) -> dict[str, Any]:
        return {metric: _fields(point.spread(metric, split)) for metric in get_args(Metric)}

    runs = {"values": point.values, "runs": point.setting.runs, "statuses": point.statuses}
    return runs | {split: metrics(split) for split in get_args(Split)}


def _fields(value: Any) -> dict[str, Any] | None:
    return asdict(value) if value else None
