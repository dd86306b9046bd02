"""What a sweep consists of, and labels for it. It is stored as sweep.json, so a report needs no recipe."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveInt, model_validator

from layerkeep.apps.research.runs.recipe import Recipe

FORMAT_VERSION = 2
Metric = Literal[
    "average_accuracy",
    "last_accuracy",
    "incremental_accuracy",
    "learning_accuracy",
    "backward_transfer",
    "forgetting",
]


class Setting(BaseModel, frozen=True):
    """One point of one of an arm's grids."""

    case: str
    arm: str
    grid: int
    values: dict[str, Any]
    """By dotted key, all that the grid sets."""
    runs: list[str]
    """The name of the run for each seed."""
    added: Literal[True] | None = None
    """Whether `widen` added it."""
    dropped_after: PositiveInt | None = None
    """The number of seeds that it got, if `drop` spared it the others."""

    @property
    def kept_runs(self) -> list[str]:
        return self.runs[: self.dropped_after]


class Plan(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    name: str
    metric: Metric
    baseline: str
    seeds: list[int]
    widen: int | None = None
    drop: float | None = None
    settings: list[Setting]
    recipes: dict[str, Recipe]
    """By the name of the run. Settings that come to the same recipe share one."""

    @property
    def is_adaptive(self) -> bool:
        return self.widen is not None or self.drop is not None

    @property
    def dropped_runs(self) -> set[str]:
        """Those that no setting needs."""
        return self.recipes.keys() - {name for setting in self.settings for name in setting.kept_runs}

    @model_validator(mode="after")
    def _has_every_run(self) -> Self:
        for setting in self.settings:
            if len(setting.runs) != len(self.seeds) or not self.recipes.keys() >= set(setting.runs):
                raise ValueError("a setting has one known run for each seed")
        return self


def by_arm(settings: Iterable[Setting]) -> dict[tuple[str, str], list[Setting]]:
    """By case and arm."""
    grouped: dict[tuple[str, str], list[Setting]] = {}
    for setting in settings:
        grouped.setdefault((setting.case, setting.arm), []).append(setting)
    return grouped


def varying_keys(settings: Iterable[Setting]) -> list[str]:
    """Those that some of the settings give another value, or none."""
    tables = [setting.values for setting in settings]
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if any(table.get(key) != tables[0].get(key) for table in tables)]


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def label(values: Mapping[str, Any], keys: Iterable[str]) -> str:
    shown = [key for key in keys if key in values]
    names = [short_name(key) for key in shown]
    return ", ".join(
        f"{name if names.count(name) == 1 else key} = {value_text(values[key])}"
        for key, name in zip(shown, names, strict=True)
    )


def short_name(key: str) -> str:
    name = key.removesuffix(".name").rpartition(".")[2]
    return {"alpha": "α", "beta": "β"}.get(name, name)


def value_text(value: Any) -> str:
    if isinstance(value, str):
        return value or "none"
    return f"{value:.10g}" if is_number(value) else json.dumps(value, ensure_ascii=False)


def run_labels(plan: Plan) -> dict[str, str]:
    """For each run: its case, its arm, what sets it apart there, and its seed."""
    labels: dict[str, str] = {}
    for place, settings in by_arm(plan.settings).items():
        keys = varying_keys(settings)
        for setting in settings:
            parts = list(filter(None, (*place, label(setting.values, keys))))
            for seed, name in zip(plan.seeds, setting.runs, strict=True):
                labels.setdefault(name, ", ".join([*parts, f"seed {seed}"]))
    return labels
