"""From a recipe's [protection] table to the arguments of `Keeper`."""

from typing import Any

import layerkeep as lk
from layerkeep.experiments.recipe import ExplicitSchedule, Protection, Schedule

_FOR_CONSOLIDATE = {"samples", "exact"}


def keeper_arguments(protection: Protection) -> dict[str, Any]:
    arguments = protection.model_dump(exclude_none=True, exclude=_FOR_CONSOLIDATE)
    if protection.schedule is not None:
        arguments["schedule"] = schedule_of(protection.schedule)
    return arguments


def consolidate_arguments(protection: Protection) -> dict[str, Any]:
    return protection.model_dump(exclude_none=True, include=_FOR_CONSOLIDATE)


def learns_from_steps(protection: Protection) -> bool:
    """Whether the importance has to watch the first task's training, when nothing is protected yet."""
    return protection.importance in ("si", "rwalk")


def schedule_of(table: Schedule) -> Any:
    if isinstance(table, ExplicitSchedule):
        return dict(table.weights)
    types = {
        "uniform": lk.Uniform,
        "geometric": lk.Geometric,
        "linear": lk.Linear,
        "step": lk.Step,
        "measured": lk.Measured,
    }
    return types[table.name](**table.model_dump(exclude={"name"}))
