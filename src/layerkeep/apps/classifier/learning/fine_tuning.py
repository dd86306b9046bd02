"""Training the backbone on new samples, against a fixed head and under a Keeper."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

import layerkeep as lk
from layerkeep.apps.classifier.learning.reservoir import Reservoir
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.data.samples import Batch, JoinedSamples, Samples, batches_per_epoch, shuffled_indices
from layerkeep.training.loop import Engine, TrainingPlan

BATCH_SIZE = 16
_RATE = 1e-4
_SOFTENING = 0.5
_WARM_SHARE = 0.1


def freeze_lookups(model: nn.Module) -> None:
    """A few texts reach few rows of an embedding table, which can be half of a model's weights."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.requires_grad_(False)


def fine_tune(
    model: NamedClassifier,
    keeper: lk.Keeper | None,
    engine: Engine,
    samples: Samples,
    reservoir: Reservoir,
    epochs: int,
    seed: int,
    report: Callable[[int, int, float], None],
) -> None:
    """The model stays in eval mode: BatchNorm statistics of a small set would undo what it knew."""
    steps = epochs * batches_per_epoch(len(samples), engine.batch_size)

    def batch_indices() -> Iterator[Tensor]:
        replayed = shuffled_indices(len(reservoir), engine.batch_size, seed + 1)
        for indices in shuffled_indices(len(samples), engine.batch_size, seed):
            yield torch.cat([indices, len(samples) + next(replayed)]) if len(reservoir) else indices

    def loss_of(batch: Batch) -> Tensor:
        return functional.cross_entropy(_SOFTENING * model(batch[0]), batch[1])

    def rate(step: int) -> float:
        return min(1.0, (step + 1) / (_WARM_SHARE * steps)) * (1 + math.cos(math.pi * step / steps)) / 2

    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(trainable, _RATE)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    plan = TrainingPlan(JoinedSamples([samples, reservoir], [0, 0]), batch_indices(), loss_of, steps, seed)
    with keeper.attach(optimizer) if keeper else contextlib.nullcontext():
        engine.train(model, plan, optimizer, scheduler, lambda step, loss: report(step, steps, loss))


@contextlib.contextmanager
def moved_layers(model: nn.Module) -> Iterator[dict[str, float]]:
    """Once the block ends, the mapping holds each layer's relative change, largest first."""
    # The wrappers' names mean nothing to a user.
    layers = {
        group["name"].removeprefix("backbone.").removeprefix("model."): group["params"]
        for group in lk.parameter_groups(model, 1.0)
    }

    def flat(name: str) -> torch.Tensor:
        return torch.cat([weight.detach().flatten() for weight in layers[name]])

    before, moved = {name: flat(name) for name in layers}, dict[str, float]()
    yield moved
    changes = {
        name: float((flat(name) - old).norm() / old.norm().clamp(min=1e-12)) for name, old in before.items()
    }
    moved.update(sorted(changes.items(), key=lambda item: -item[1]))
