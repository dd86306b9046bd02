"""From a recipe's [sweep] table to the plan, by grids of dotted keys. See docs/reference/recipes.md."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from layerkeep.apps.research.runs.arguments import check_arguments
from layerkeep.apps.research.runs.limits import check_sizes
from layerkeep.apps.research.runs.recipe import Recipe, RecipeTable
from layerkeep.apps.research.runs.recipe_file import (
    fingerprint,
    keys_of_kind,
    overridden,
    parse_recipe,
    parse_table,
    read_tables,
)
from layerkeep.apps.research.sweeps.plan import Metric, Plan, Setting, is_number
from layerkeep.system.errors import LayerkeepError, unknown_choice

_ONLY_ARM = "all"
_MOST_RUNS = 100_000
_DECIDE_THE_TASKS = {"name", "tasks", "stream", "scenario", "increment", "class_order", "label_column"}
_DECIDE_THE_TEST_DATA = _DECIDE_THE_TASKS | {"test_per_class"}
_DECIDE_THE_VALIDATION_DATA = _DECIDE_THE_TASKS | {"validation", "train_per_class"}
Keys = dict[str, Any]

REMOVED = ""
# The `name` of these says which other keys they may hold.
_TABLES_OF_A_KIND = ("model", "method", "protection.schedule", "method.schedule")
# The keys of these are a model's names, which hold dots.
_TABLES_OF_NAMES = (".layers", ".schedule.weights")


class Sweep(RecipeTable):
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] | None = None
    metric: Metric = "average_accuracy"
    baseline: str | None = None
    grid: Keys = {}
    arms: dict[str, Annotated[list[Keys], Field(min_length=1)]] = {}
    cases: dict[str, Keys] = {}
    widen: int = 0
    drop: float | None = None

    @field_validator("arms", mode="before")
    @classmethod
    def _each_a_list_of_grids(cls, arms: Any) -> Any:
        if not isinstance(arms, dict):
            raise ValueError("Give each arm a table of its own name, as in [sweep.arms.uniform].")
        return {name: grids if isinstance(grids, list) else [grids] for name, grids in arms.items()}

    @field_validator("widen", mode="before")
    @classmethod
    def _a_count(cls, widen: Any) -> Any:
        if type(widen) is not int or widen < 0:
            raise ValueError(f"Give the most values to add beyond an edge, as in widen = 3, not {widen!r}.")
        return widen

    @field_validator("drop", mode="before")
    @classmethod
    def _a_margin(cls, drop: Any) -> Any:
        if not is_number(drop) or not 0 <= drop < math.inf:
            raise ValueError(
                f"Give the percentage points by which a setting may trail, as in drop = 2, not {drop!r}. "
                "Leave it out to run every seed."
            )
        return drop

    @model_validator(mode="after")
    def _keys_fit(self) -> Self:
        if self.seeds and len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds holds one twice, which would count as new evidence. Remove it.")
        grids = [self.grid, *self.cases.values(), *(grid for arm in self.arms.values() for grid in arm)]
        if any("seed" in grid for grid in grids):
            raise ValueError("The seed is not a setting to choose. List the seeds as sweep.seeds.")
        if self.baseline is not None and self.baseline not in (self.arms or [_ONLY_ARM]):
            raise unknown_choice("baseline", self.baseline, self.arms or [_ONLY_ARM])
        return self


def load_plan(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Plan:
    """Every run's recipe is checked here, before any is trained."""
    tables = overridden(read_tables(path), overrides or {})
    if not isinstance(tables.get("sweep"), dict):
        raise LayerkeepError(
            f"{path} has no [sweep] table. Add one, as in `[sweep]` and `seeds = [0, 1, 2]`, "
            "or use `layerkeep run`."
        )
    sweep = parse_table(Sweep, tables.pop("sweep"), f"The [sweep] table of {path}")
    asked = {key: value for key, value in flattened(overrides or {}).items() if key.split(".")[0] != "sweep"}
    seeds = sweep.seeds or [tables.get("seed", 0)]
    settings: dict[tuple[str, ...], Setting] = {}
    recipes: dict[str, Recipe] = {}
    for case, arm, grid, values in _points(sweep, len(seeds)):
        fixed = flattened(sweep.cases.get(case, {}))
        place = ", ".join([*filter(None, [case]), arm, *(f"{k} = {v!r}" for k, v in values.items())])
        own = applied(applied(tables, fixed), values)
        runs = {}
        for seed in seeds:
            own["seed"] = seed
            recipe = checked_recipe(own, f"The recipe {path} ({place})")
            runs[run_name(recipe)] = recipe
            _refuse_lost_keys("--set", lost_keys(asked, fixed | values, own), arm)
        _refuse_lost_keys(f"The case {case!r}'s", lost_keys(fixed, values, own), arm)
        recipes |= runs
        setting = Setting(case=case, arm=arm, grid=grid, values=flattened(values), runs=list(runs))
        settings.setdefault((case, arm, *runs), setting)
    plan = Plan(
        name=Path(path).stem,
        metric=sweep.metric,
        baseline=sweep.baseline or next(iter(sweep.arms), _ONLY_ARM),
        seeds=seeds,
        widen=sweep.widen or None,
        drop=sweep.drop,
        settings=list(settings.values()),
        recipes=recipes,
    )
    _refuse_unfair_comparisons(plan)
    return plan


def run_name(recipe: Recipe) -> str:
    return fingerprint(recipe)[:16]


def _points(sweep: Sweep, seeds: int) -> Iterator[tuple[str, str, int, Keys]]:
    shared, cases = flattened(sweep.grid), sweep.cases or [""]
    grids = [
        (arm, number, axes_of(shared, flattened(grid)))
        for arm, own in (sweep.arms or {_ONLY_ARM: [{}]}).items()
        for number, grid in enumerate(own)
    ]
    for key in shared:
        if not any(key in axes for *_, axes in grids):
            raise LayerkeepError(f"No arm has a place for {key} of [sweep.grid]. Remove it, or add one.")
    if seeds * len(cases) * sum(math.prod(map(len, axes.values())) for *_, axes in grids) > _MOST_RUNS:
        raise LayerkeepError(f"The sweep has over {_MOST_RUNS:,} runs. Give it fewer values.")
    for case, (arm, number, axes) in itertools.product(cases, grids):
        for values in itertools.product(*axes.values()):
            yield case, arm, number, dict(zip(axes, values, strict=True))


def checked_recipe(tables: Keys, source: str) -> Recipe:
    recipe = parse_recipe(tables, source)
    check_sizes(recipe)
    try:
        if recipe.protection is not None:
            check_arguments(recipe.protection)
    except LayerkeepError as error:
        raise LayerkeepError(f"{source} is not valid:\n  protection: {error}") from None
    return recipe


def _refuse_lost_keys(whose: str, keys: list[str], arm: str) -> None:
    if keys:
        raise LayerkeepError(
            f"{whose} {keys[0]} would be lost in the arm {arm!r}, where the sweep sets it or its table. "
            "Set it in one place only."
        )


def _refuse_unfair_comparisons(plan: Plan) -> None:
    def differ(settings: list[Setting], keys: set[str]) -> bool:
        return len({plan.recipes[each.runs[0]].data.model_dump_json(include=keys) for each in settings}) > 1

    remedy = "Give each kind of data its own table under [sweep.cases]."
    for _, in_case in itertools.groupby(plan.settings, lambda setting: setting.case):
        settings = list(in_case)
        if differ(settings, _DECIDE_THE_TEST_DATA):
            raise LayerkeepError(f"The sweep would compare settings on different test data. {remedy}")
        for arm, in_arm in itertools.groupby(settings, lambda setting: setting.arm):
            rivals = list(in_arm)
            if differ(rivals, _DECIDE_THE_VALIDATION_DATA):
                raise LayerkeepError(
                    f"The settings of the arm {arm!r} have different validation data. {remedy}"
                )
            if len(rivals) > 1 and not plan.recipes[rivals[0].runs[0]].data.validation:
                raise LayerkeepError(
                    f"The arm {arm!r} has {len(rivals)} settings and no validation data to choose one on. "
                    "Set data.validation above 0."
                )


def flattened(table: Mapping[str, Any], prefix: str = "", whole: tuple[str, ...] = _TABLES_OF_NAMES) -> Keys:
    """By dotted key. A table whose key ends in one of `whole` stays one value."""
    flat: Keys = {}
    for name, value in table.items():
        key = prefix + name
        is_opened = isinstance(value, dict) and value and not key.endswith(whole)
        flat |= flattened(value, f"{key}.", whole) if is_opened else {key: value}
    return flat


def axes_of(shared: Keys, own: Keys) -> dict[str, list[Any]]:
    """The values to try for each key of an arm's grid, and for each shared key that the arm leaves open."""
    kept = {key: value for key, value in shared.items() if not _is_taken(key, own)}
    axes = {key: value if isinstance(value, list) else [value] for key, value in (kept | own).items()}
    for key, values in axes.items():
        if not values:
            raise LayerkeepError(f"The sweep has no values for {key}. Give some, or [[]] for an empty list.")
    return axes


def applied(tables: Keys, values: Keys) -> Keys:
    """Tables and their kinds go first, so that a new kind drops only the keys of the old one."""
    for key in sorted(values, key=lambda key: (key.count("."), not _names_a_kind(key))):
        value = values[key]
        if _names_a_kind(key) and value not in (REMOVED, _found(tables, key)):
            key, value = key.removesuffix(".name"), {"name": value}
        if value != {} or _found(tables, key) is None:
            tables = overridden(tables, {key: None if value == REMOVED else value})
    return tables


def lost_keys(wanted: Keys, later: Keys, tables: Keys) -> list[str]:
    """Those that lack their wanted value in the end, unless a `later` key removed their whole table."""

    def holds(key: str, value: Any) -> bool:
        found = _found(tables, key)
        if value in (None, REMOVED):
            return found is None
        if any(key.startswith(f"{table}.") for table in later if later[table] == REMOVED):
            return True
        return found is not None if value == {} else bool(found == value)

    return [key for key, value in wanted.items() if not holds(key, value)]


def _is_taken(key: str, own: Keys) -> bool:
    """Whether the arm sets or removes the key, or names a kind of table that has no such key."""
    for other, value in own.items():
        if value != {} and (key == other or key.startswith(f"{other}.")):
            return True
        table = other.removesuffix("name")
        if _names_a_kind(other) and key.startswith(table):
            kinds = value if isinstance(value, list) else [value]
            if not any(key.removeprefix(table).split(".")[0] in keys_of_kind(kind) for kind in kinds):
                return True
    return False


def _found(tables: Any, key: str) -> Any:
    for part in key.split("."):
        tables = tables.get(part) if isinstance(tables, dict) else None
    return tables


def _names_a_kind(key: str) -> bool:
    return key.endswith(".name") and key.removesuffix(".name") in _TABLES_OF_A_KIND
