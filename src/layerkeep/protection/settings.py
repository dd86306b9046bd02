"""A Keeper's arguments, checked and with their defaults resolved."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from layerkeep.layers import GRANULARITIES, LayerSpec
from layerkeep.protection.importances.registry import IMPORTANCES, Importance, names_with
from layerkeep.schedules import (
    Measured,
    Schedule,
    checked_schedule,
    schedule_from_json,
    schedule_to_json,
)
from layerkeep.system.checks import checked_number
from layerkeep.system.errors import LayerkeepError, unknown_choice

DEFAULT_DISTILLATION = 0.3


@dataclass(frozen=True)
class KeeperSettings:
    importance: str
    schedule: Schedule
    strength: float | None
    """None under a budget, and for the default until a task is consolidated."""
    budget: float | None
    layers: LayerSpec
    decay: float
    anchor: str
    batchnorm: str
    distillation: float = DEFAULT_DISTILLATION
    awaits_gradient: bool = False
    """The strength is a language model's default, which the first gradient may still raise."""

    def __post_init__(self) -> None:
        for name, choices in (
            ("importance", IMPORTANCES),
            ("anchor", ("last", "each")),
            ("batchnorm", ("freeze", "update")),
        ):
            if getattr(self, name) not in list(choices):
                raise unknown_choice(name, getattr(self, name), choices)
        resolved: dict[str, Any] = {
            "schedule": checked_schedule(self.schedule),
            "decay": checked_number("decay", self.decay, at_most=1),
            "distillation": checked_number("distillation", self.distillation),
            "layers": _checked_layers(self.layers),
        }
        if self.budget is not None:
            resolved["budget"] = checked_number("budget", self.budget, positive=True)
            self._check_budget()
        elif self.strength is not None:
            resolved["strength"] = checked_number("strength", self.strength)
        if self.anchor == "each" and not self.method.allows_own_anchors:
            raise LayerkeepError(
                f"importance={self.importance!r} combines the tasks in its own way. Leave out anchor."
            )
        if self.decay != 1 and not self.adds_tasks_up:
            raise LayerkeepError(
                f"With importance={self.importance!r}, each task's values replace the earlier ones, so "
                "there is nothing to decay. Leave out decay."
            )
        for name, value in resolved.items():
            object.__setattr__(self, name, value)

    @property
    def method(self) -> Importance:
        return IMPORTANCES[self.importance]

    @property
    def adds_tasks_up(self) -> bool:
        return self.method.adds_up or self.anchor == "each"

    def with_default_importance(self, has_near_probes: bool) -> "KeeperSettings":
        """Probes near the new task do without curvature, unless a setting needs it."""
        needs_quadratic = (
            self.budget is not None or isinstance(self.schedule, Measured) or not self.distillation
        )
        importance = "probes" if has_near_probes and not needs_quadratic else "kronecker"
        if self.importance == importance:
            return self
        # The default of the KL term alone says nothing about a quadratic.
        is_default = not self.method.is_quadratic and self.strength == self.method.default_strength
        return replace(self, importance=importance, strength=None if is_default else self.strength)

    def with_amount(self, strength: float | None = None, budget: float | None = None) -> "KeeperSettings":
        return replace(self, strength=strength, budget=budget, awaits_gradient=False)

    def changes_from(self, before: "KeeperSettings") -> str:
        """Of what a user can set, in words. A default strength that has found its value is no change."""
        names = ["budget", "schedule"] if before.awaits_gradient else ["strength", "budget", "schedule"]
        names = [name for name in names if getattr(self, name) != getattr(before, name)]
        new, old = (
            " and ".join(f"{name}={getattr(each, name)}" for name in names) for each in (self, before)
        )
        return f"{new}, not with {old}" if names else ""

    def without_curvature(self, feature: str) -> str:
        return (
            f"{feature} needs curvature, and importance={self.importance!r} is not that. "
            f"Use one of: {names_with('is_curvature')}."
        )

    def check_sharded(self, distributed: bool) -> None:
        if not distributed:
            raise LayerkeepError(
                "No rank can work alone on a sharded model (FSDP). Leave out distributed=False."
            )
        if self.method.record_step or isinstance(self.schedule, Measured):
            what = f"importance={self.importance!r}" if self.method.record_step else "A Measured schedule"
            raise LayerkeepError(
                f"{what} is not supported on a sharded model (FSDP). Use the default, or train with "
                "DistributedDataParallel."
            )

    def check_consolidation(self, has_data: bool, has_loss: bool, exact: bool) -> None:
        given, is_measured = f"importance={self.importance!r}", isinstance(self.schedule, Measured)
        if not has_data and (is_measured or self.method.needs_data):
            needer = "A Measured schedule" if is_measured else given
            raise LayerkeepError(f"{needer} needs the task's data. Call consolidate(data).")
        if has_loss and not self.method.takes_loss and not is_measured:
            raise LayerkeepError(
                f"{given} does not use loss=. Pass likelihood=, or use {names_with('takes_loss')}."
            )
        if exact and not self.method.takes_exact:
            raise LayerkeepError(f"exact=True is for {names_with('takes_exact')}, not {given}. Leave it out.")

    def _check_budget(self) -> None:
        if not self.method.is_curvature:
            raise LayerkeepError(self.without_curvature("A budget"))
        if self.strength is not None:
            raise LayerkeepError("A budget sets the strength by itself. Give budget or strength, not both.")
        if self.anchor != "last":
            raise LayerkeepError("A budget limits the drift from the last anchor. Leave out anchor='each'.")

    def to_json(self) -> dict[str, Any]:
        document = {field.name: getattr(self, field.name) for field in fields(self)}
        return document | {"schedule": schedule_to_json(self.schedule)}

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "KeeperSettings":
        return cls(**{**document, "schedule": schedule_from_json(document["schedule"])})


def _checked_layers(layers: LayerSpec) -> LayerSpec:
    if isinstance(layers, Mapping):
        return {name: _checked_patterns(name, patterns) for name, patterns in layers.items()}
    if layers not in GRANULARITIES:
        raise unknown_choice("layer granularity", layers, GRANULARITIES)
    return layers


def _checked_patterns(name: object, patterns: object) -> list[str]:
    listed = (
        list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    )
    if not isinstance(name, str) or not all(isinstance(pattern, str) for pattern in listed):
        raise LayerkeepError(
            f"The layer {name!r} is not given by names. Write layers={{'head': ['fc', 'classifier.*']}}."
        )
    return [str(pattern) for pattern in listed]
