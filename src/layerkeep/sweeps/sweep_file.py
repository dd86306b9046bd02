"""From a recipe's [sweep] table to the plan. docs/sweeps.md describes each key."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from layerkeep.errors import LayerkeepError, unknown_choice
from layerkeep.experiments.protection import check_arguments
from layerkeep.experiments.recipe import Recipe, Section
from layerkeep.experiments.recipe_file import fingerprint, overridden, parse_recipe, parse_table, read_tables
from layerkeep.sweeps.plan import Metric, Plan, Setting

Table = dict[str, Any]

_ONLY_ARM = "all"
_MOST_RUNS = 100_000
# The `name` of these says which other keys they may hold.
_TABLES_OF_A_KIND = ("model", "method", "protection.schedule", "method.schedule")
# The keys of these are a model's names, which hold dots.
_TABLES_OF_NAMES = (".layers", ".schedule.weights")
_DECIDE_THE_TEST = {"name", "tasks", "stream", "scenario", "validation", "increment", "class_order"}


class Sweep(Section):
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] | None = None
    metric: Metric = "average_accuracy"
    baseline: str | None = None
    grid: Table = {}
    arms: dict[str, Annotated[list[Table], Field(min_length=1)]] = {}
    cases: dict[str, Table] = {}

    @field_validator("arms", mode="before")
    @classmethod
    def _each_a_list_of_grids(cls, arms: Any) -> Any:
        if not isinstance(arms, dict):
            raise ValueError("Give each arm a table of its own name, as in [sweep.arms.uniform].")
        return {name: grids if isinstance(grids, list) else [grids] for name, grids in arms.items()}

    @model_validator(mode="after")
    def _keys_fit(self) -> Self:
        if self.seeds and len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds holds one twice, which would count as new evidence. Remove it.")
        if self.baseline is not None and self.baseline not in (self.arms or [_ONLY_ARM]):
            raise unknown_choice("baseline", self.baseline, self.arms or [_ONLY_ARM])
        return self


def load_plan(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Plan:
    """Every run's recipe is checked here, before any is trained."""
    tables = read_tables(path)
    if not isinstance(tables.get("sweep"), dict):
        raise LayerkeepError(
            f"{path} has no [sweep] table. Add one, as in `[sweep]` and `seeds = [0, 1, 2]`, "
            "or use `layerkeep run`."
        )
    overrides = overrides or {}
    tables = overridden(tables, overrides)
    sweep = parse_table(Sweep, tables.pop("sweep", {}), f"The [sweep] table of {path}")
    seeds = sweep.seeds or [tables.get("seed", 0)]
    settings: dict[tuple[str, ...], Setting] = {}
    recipes: dict[str, Recipe] = {}
    for case, arm, grid, values in _points(sweep, len(seeds)):
        fixed = _flattened(sweep.cases.get(case, {}))
        if clash := sorted(overrides.keys() & {*fixed, *values, *["seed"] * bool(sweep.seeds)}):
            raise LayerkeepError(
                f"--set {clash[0]} would be lost, as the sweep sets that key. Change it under [sweep]."
            )
        place = ", ".join([*filter(None, [case]), arm, *(f"{k} = {v!r}" for k, v in values.items())])
        own = _applied(_applied(tables, fixed), values)
        by_seed = [_checked(own | {"seed": seed}, f"The recipe {path} ({place})") for seed in seeds]
        runs = {run_name(recipe): recipe for recipe in by_seed}
        recipes |= runs
        setting = Setting(case=case, arm=arm, grid=grid, values=values, runs=list(runs))
        settings.setdefault((case, arm, *runs), setting)
    plan = Plan(
        name=Path(path).stem,
        metric=sweep.metric,
        baseline=sweep.baseline or next(iter(sweep.arms), _ONLY_ARM),
        seeds=seeds,
        settings=list(settings.values()),
        recipes=recipes,
    )
    _refuse_choice_on_test_data(plan)
    return plan


def run_name(recipe: Recipe) -> str:
    return fingerprint(recipe)[:16]


def _points(sweep: Sweep, seeds: int) -> Iterator[tuple[str, str, int, Table]]:
    runs = 0
    for case, (arm, grids) in itertools.product(
        sweep.cases or [""], (sweep.arms or {_ONLY_ARM: [{}]}).items()
    ):
        for number, grid in enumerate(grids):
            axes = _axes(_flattened(sweep.grid), _flattened(grid))
            runs += seeds * math.prod(map(len, axes.values()))
            if runs > _MOST_RUNS:
                raise LayerkeepError(f"The sweep has over {_MOST_RUNS:,} runs. Give it fewer values.")
            for values in itertools.product(*axes.values()):
                yield case, arm, number, dict(zip(axes, values, strict=True))


def _axes(shared: Table, own: Table) -> dict[str, list[Any]]:
    """What an arm sets or removes, and all below it, is no longer the shared grid's to set."""
    taken = {key.removesuffix(".name") if _names_a_kind(key) else key for key in own if own[key] != {}}
    kept = {key: value for key, value in shared.items() if not any(_is_within(key, top) for top in taken)}
    axes = {key: value if isinstance(value, list) else [value] for key, value in (kept | own).items()}
    for key, values in axes.items():
        if not values:
            raise LayerkeepError(f"The sweep has no values for {key}. Give some, or [[]] for an empty list.")
    return axes


def _flattened(table: Table, prefix: str = "") -> Table:
    flat: Table = {}
    for name, value in table.items():
        key = prefix + name
        if key == "seed":
            raise LayerkeepError("The seed is not a setting to choose. List the seeds as sweep.seeds.")
        is_opened = isinstance(value, dict) and value and not key.endswith(_TABLES_OF_NAMES)
        flat |= _flattened(value, f"{key}.") if is_opened else {key: value}
    return flat


def _applied(tables: Table, values: Table) -> Table:
    """Tables and their kinds go first, so that a new kind drops only the keys of the old one."""
    for key in sorted(values, key=lambda key: (key.count("."), not _names_a_kind(key))):
        value, parent = values[key], key.rpartition(".")[0]
        if _names_a_kind(key) and value != "" and _found(tables, key) != value:
            key, value = parent, {"name": value}
        if value != {} or _found(tables, key) is None:
            tables = overridden(tables, {key: None if value == "" else value})
    return tables


def _found(tables: Any, key: str) -> Any:
    for part in key.split("."):
        tables = tables.get(part) if isinstance(tables, dict) else None
    return tables


def _names_a_kind(key: str) -> bool:
    return key.endswith(".name") and key.removesuffix(".name") in _TABLES_OF_A_KIND


def _is_within(key: str, top: str) -> bool:
    return key == top or key.startswith(f"{top}.")


def _checked(tables: Table, subject: str) -> Recipe:
    recipe = parse_recipe(tables, subject)
    try:
        if recipe.protection is not None:
            check_arguments(recipe.protection)
    except LayerkeepError as error:
        raise LayerkeepError(f"{subject} is not valid:\n  protection: {error}") from None
    return recipe


def _refuse_choice_on_test_data(plan: Plan) -> None:
    for (_, arm), group in itertools.groupby(plan.settings, lambda setting: (setting.case, setting.arm)):
        recipes = [plan.recipes[setting.runs[0]] for setting in group]
        if len(recipes) > 1 and not all(recipe.data.validation for recipe in recipes):
            raise LayerkeepError(
                f"The arm {arm!r} has {len(recipes)} settings and no validation data to choose one on. "
                "Set data.validation above 0."
            )
        if len({recipe.data.model_dump_json(include=_DECIDE_THE_TEST) for recipe in recipes}) > 1:
            raise LayerkeepError(
                f"The settings of the arm {arm!r} have different validation data, so the easiest would be "
                "chosen. Give each kind of data its own table under [sweep.cases]."
            )
