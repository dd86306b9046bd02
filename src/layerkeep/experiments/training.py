"""The one training loop. A method supplies the samples, the parameters and the loss."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from layerkeep.data.samples import Batch
from layerkeep.errors import LayerkeepError
from layerkeep.experiments.recipe import Training

# Reading the loss makes the host wait for an accelerator, so it is not read at every step.
_STEPS_BETWEEN_REPORTS = 10


class DivergedError(LayerkeepError):
    """Training reached a loss or weights that are not finite."""


def build_optimizer(
    groups: list[nn.Parameter] | list[dict[str, Any]], settings: Training
) -> torch.optim.Optimizer:
    lr, momentum, weight_decay = settings.lr, settings.momentum, settings.weight_decay
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=lr, momentum=momentum, weight_decay=weight_decay)
    adam = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.AdamW
    return adam(groups, lr=lr, betas=(momentum, 0.999), weight_decay=weight_decay, fused=True)


def build_scheduler(optimizer: torch.optim.Optimizer, settings: Training, steps: int) -> LRScheduler:
    if settings.lr_decay == "cosine":
        return LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2)
    return LambdaLR(optimizer, lambda _: 1.0)


def train(
    optimizer: torch.optim.Optimizer,
    scheduler: LRScheduler,
    loss_of: Callable[[Batch], Tensor],
    batches: Iterable[Batch],
    steps: int,
    report: Callable[[int, float], None],
) -> None:
    """Take `steps` steps, and now and then `report` the step and the mean loss since the last report."""
    recent = []
    for step, batch in enumerate(itertools.islice(batches, steps), start=1):
        optimizer.zero_grad()
        loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        scheduler.step()
        recent.append(loss.detach())
        if step % _STEPS_BETWEEN_REPORTS == 0 or step == steps:
            mean_loss = torch.stack(recent).mean().item()
            if not math.isfinite(mean_loss):
                raise DivergedError(
                    f"Training diverged: the loss is {mean_loss} by step {step}. Lower training.lr."
                )
            report(step, mean_loss)
            recent.clear()
    optimizer.zero_grad()
    if not all(weight.isfinite().all() for group in optimizer.param_groups for weight in group["params"]):
        raise DivergedError("Training diverged: some weights are not finite. Lower training.lr.")
