"""The settings that continue a grid beyond one of its edges."""

import math
from collections.abc import Mapping, Sequence

from layerkeep.apps.research.runs.recipe import Recipe
from layerkeep.apps.research.runs.recipe_file import overridden
from layerkeep.apps.research.sweeps.edges import Edge, axis, edges, grid_of, tried
from layerkeep.apps.research.sweeps.plan import Setting, is_number
from layerkeep.apps.research.sweeps.sweep_file import checked_recipe, run_name
from layerkeep.system.errors import LayerkeepError

# A lower value of these makes for a smaller step. For other keys, such as α, neither side is the safer one.
_STEP_SIZES = (
    "training.lr",
    "training.backbone_factor",
    "method.alignment_lr",
    "protection.strength",
    "method.orthogonality",
    "training.weight_decay",
    "training.momentum",
)
Addition = tuple[Setting, dict[str, Recipe]]


def values_beyond(outer: float, inner: float) -> list[float]:
    """What may follow `inner` and `outer`. Of several, the first that the recipe takes is meant."""
    if outer <= 0:
        return []
    # Nothing has a ratio to 0, so there the distance is continued.
    exact = outer * (outer / inner) if inner > 0 else 2.0 * outer - inner
    if not 0 < exact < math.inf:
        return []
    value = _tidy(exact, abs(exact - outer))
    if not (isinstance(outer, int) and isinstance(inner, int)):
        return [value]
    if round(value) >= 1 and round(value) != outer:
        return [round(value)]
    # A strength that is written as 1 goes on below that, but a count can only end there.
    return [value, 1] if outer > 1 else [value]


def _tidy(exact: float, step: float) -> float:
    """Two digits, or more if the step needs them. What is short already, such as 128 or 0.125, stays."""
    rounded = {digits: float(f"{exact:.{digits}g}") for digits in range(2, 18)}
    if math.isclose(rounded[4], exact):
        return rounded[4]
    return next(value for value in rounded.values() if abs(value - exact) <= step / 4)


def settings_beyond(
    edge: Edge, chosen: Setting, arm: Sequence[Setting], recipes: Mapping[str, Recipe]
) -> list[Addition]:
    """The next value, with all values of the grid's other keys. Empty if the recipe refuses it."""
    key, own_grid = edge.key, grid_of(chosen, arm)
    inner = axis(key, chosen, arm)[-2 if edge.side == "highest" else 1]
    # If the key differs only between grids, as α does with a grid of strengths each, it gets a new grid.
    grid = chosen.grid if len(tried(key, own_grid)) > 1 else 1 + max(setting.grid for setting in arm)
    rim = [setting for setting in own_grid if setting.values.get(key) == edge.value]
    present = {setting.runs[0] for setting in arm}
    for value in values_beyond(edge.value, inner):
        if _moved(chosen, key, value, grid, recipes):
            moved = filter(None, (_moved(setting, key, value, grid, recipes) for setting in rim))
            return [(setting, runs) for setting, runs in moved if setting.runs[0] not in present]
    return []


def _moved(
    setting: Setting, key: str, value: float, grid: int, recipes: Mapping[str, Recipe]
) -> Addition | None:
    tables = [overridden(recipes[name].model_dump(exclude_none=True), {key: value}) for name in setting.runs]
    try:
        by_seed = [checked_recipe(each, "The recipe") for each in tables]
    except LayerkeepError:
        return None
    runs = {run_name(recipe): recipe for recipe in by_seed}
    changes = {"values": setting.values | {key: value}, "grid": grid, "runs": list(runs), "added": True}
    return setting.model_copy(update=changes), runs


def gentlest(arm: Sequence[Setting]) -> tuple[Setting, list[Edge]]:
    """The setting least likely to diverge, and those of its edges that lead to still smaller steps."""

    def sizes(setting: Setting) -> list[float]:
        return [value if is_number(value := setting.values.get(key, "")) else math.inf for key in _STEP_SIZES]

    setting = min(arm, key=sizes)
    lowest = {edge.key: edge for edge in edges(setting, arm) if edge.side == "lowest"}
    return setting, [lowest[key] for key in _STEP_SIZES if key in lowest]
