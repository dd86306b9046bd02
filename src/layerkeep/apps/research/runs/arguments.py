"""From a recipe's tables to the arguments of the optimizer, of `Keeper` and of `profile`."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

import layerkeep as lk
from layerkeep.apps.research.methods.baselines import FineTuning, Groups, NearestMean
from layerkeep.apps.research.runs.recipe import ExplicitSchedule, Profiling, Protection, Schedule, Training
from layerkeep.layers import find_layers
from layerkeep.models.classifier import Classifier
from layerkeep.protection.importances.registry import IMPORTANCES
from layerkeep.schedules import layer_weights
from layerkeep.system.devices import repeatable
from layerkeep.system.errors import LayerkeepError
from layerkeep.training.loop import cosine_decay

_LARGEST_RATE = 1e30
_FOR_CONSOLIDATE = {"samples", "exact"}


def build_optimizer(groups: Groups, settings: Training) -> torch.optim.Optimizer:
    lr, momentum, weight_decay = settings.lr, settings.momentum, settings.weight_decay
    if max(lr, weight_decay, *(group.get("lr", lr) for group in groups)) > _LARGEST_RATE:
        raise LayerkeepError(
            "A learning rate or the weight decay is too large to compute with. "
            "Lower it in [training], or choose a milder method.schedule."
        )
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=lr, momentum=momentum, weight_decay=weight_decay)
    adam = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.AdamW
    return adam(groups, lr=lr, betas=(momentum, 0.999), weight_decay=weight_decay, fused=True)


def build_scheduler(optimizer: torch.optim.Optimizer, settings: Training, steps: int) -> LRScheduler:
    if settings.lr_decay == "cosine":
        return cosine_decay(optimizer, steps)
    drop = round(settings.lr_drop_at * steps) if settings.lr_decay == "step" else steps
    return LambdaLR(optimizer, lambda step: 1.0 if step < drop else 0.1)


def keeper_arguments(protection: Protection) -> dict[str, Any]:
    arguments = protection.model_dump(exclude_none=True, exclude=_FOR_CONSOLIDATE)
    if protection.schedule is not None:
        arguments["schedule"] = schedule_of(protection.schedule)
    return arguments


def consolidate_arguments(protection: Protection) -> dict[str, Any]:
    return protection.model_dump(exclude_none=True, include=_FOR_CONSOLIDATE)


def check_arguments(protection: Protection) -> None:
    """Have a Keeper judge all that does not depend on the model."""
    with torch.device("meta"):
        stand_in = nn.Linear(1, 1)
    lk.Keeper(stand_in, **keeper_arguments(protection)).close()


def check_layers(protection: Protection, model: nn.Module) -> None:
    """A Keeper would meet a wrong layer name only at its first consolidation, after a task's training."""
    layers = find_layers(model, protection.layers or "block")
    if protection.schedule is not None:
        layer_weights(schedule_of(protection.schedule), layers)


def learns_from_steps(protection: Protection) -> bool:
    """Whether the importance has to watch the first task's training, when nothing is protected yet."""
    return IMPORTANCES[protection.importance or "kronecker"].record_step is not None


def schedule_of(table: Schedule) -> Any:
    if isinstance(table, ExplicitSchedule):
        return dict(table.weights)
    return getattr(lk, table.name.capitalize())(**table.model_dump(exclude={"name"}))


def check_profiling(settings: Profiling, method: FineTuning) -> None:
    """Before any training is spent."""
    if max(settings.after) > (tasks := len(method.stream.tasks)):
        raise LayerkeepError(f"profile.after names task {max(settings.after)} of {tasks}. Lower it.")
    if 0 in settings.after and isinstance(method, NearestMean):
        raise LayerkeepError("Nearest means have no head before task 1. Remove 0 from profile.after.")
    with _backbone_and(method.model, method.as_trained(0)[1]):
        find_layers(method.model, settings.layers)


def profile_task(method: FineTuning, task: int, settings: Profiling, seed: int) -> dict[str, Any]:
    profile = partial(lk.profile, method.model, seed=seed)
    with _backbone_and(method.model, method.as_trained(task)[1]), repeatable(seed, method.engine.device):
        return method.measure(profile, task, **settings.model_dump(exclude={"after"})).to_dict()


@contextlib.contextmanager
def _backbone_and(model: Classifier, heads: Sequence[int]) -> Iterator[None]:
    """A profile covers what is trainable. Here that includes what a method froze, and no idle head."""
    before = [(weight, weight.requires_grad) for weight in model.parameters()]
    model.backbone.requires_grad_(True)
    for number, head in enumerate(model.heads):
        head.requires_grad_(number in heads)
    try:
        yield
    finally:
        for weight, was_trainable in before:
            weight.requires_grad_(was_trainable)
