"""Fine-tuning, which all methods build on, and the other baselines."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from layerkeep.apps.research.datasets.streams import TaskStream
from layerkeep.data.samples import Batch, JoinedSamples, Samples, shuffled_indices
from layerkeep.models.classifier import Classifier, cosine_heads
from layerkeep.training.loop import Engine

_Result = TypeVar("_Result")
Groups = list[dict[str, Any]]


@dataclass
class FineTuning:
    """Train every weight on each task in turn. Other methods override the parts in which they differ."""

    model: Classifier
    stream: TaskStream
    engine: Engine

    def learned_after(self, task: int) -> int:
        """How many tasks are known once the training that starts at `task` ends."""
        return task + 1

    def prepare(self, task: int, backbone_lr: float) -> Groups:
        """Ready the model for training, and return the optimizer's groups. The heads keep its own rate."""
        self.model.train()
        return [
            {"params": list(self.model.backbone.parameters()), "lr": backbone_lr},
            {"params": list(self.model.heads.parameters())},
        ]

    def samples(self, task: int) -> Samples:
        return self.stream.tasks[task].train

    def epoch_size(self, task: int) -> int:
        return len(self.samples(task))

    def batch_indices(self, task: int, seed: int) -> Iterator[Tensor]:
        """For each step, the indices of its batch in `samples(task)`."""
        return shuffled_indices(self.epoch_size(task), self.engine.batch_size, seed)

    def as_trained(self, task: int) -> tuple[Samples, Sequence[int]]:
        """The task's own samples, and the heads whose outputs their labels index: what a Keeper protects."""
        return self.stream.tasks[task].train, self.stream.heads(task)

    def has_curvature(self, task: int) -> bool:
        """A choice among one class is certain whatever the weights, so it leaves nothing to measure."""
        return sum(self.stream.head_sizes[head] for head in self.as_trained(task)[1]) > 1

    def measure(self, function: Callable[..., _Result], task: int, **arguments: Any) -> _Result:
        """Call `Keeper.consolidate`, or the like, on the task's own samples and loss."""
        samples, heads = self.as_trained(task)
        return function(
            self.engine.batches(samples),
            forward=lambda model, batch: model(batch[0], heads),
            likelihood="categorical",
            **arguments,
        )

    def loss(self, task: int, batch: Batch) -> Tensor:
        inputs, labels = batch
        return functional.cross_entropy(self.model(inputs, self.stream.heads(task)), labels)

    def finish(self, task: int, seed: int) -> None:
        """What follows a task's training. The model is in eval mode."""

    def scores(self, task: int, learned: int, inputs: Tensor) -> Tensor:
        """Predict for `task` when `learned` tasks are known. The highest score wins."""
        logits: Tensor = self.model(inputs, self.stream.heads(task, learned))
        return logits

    def state_dict(self) -> dict[str, Tensor]:
        """What the method keeps between tasks, beside the model."""
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        pass


class FrozenBackbone(FineTuning):
    """Train the backbone on the first task only, and from then on the heads alone."""

    def prepare(self, task: int, backbone_lr: float) -> Groups:
        groups = super().prepare(task, backbone_lr)
        if task == 0:
            return groups
        self.model.backbone.eval().requires_grad_(False)
        return groups[1:]


class JointTraining(FineTuning):
    """Train once on all tasks together: what could be had if old data were kept."""

    def learned_after(self, task: int) -> int:
        return len(self.stream.tasks)

    def samples(self, task: int) -> Samples:
        return joined_tasks(self.stream, len(self.stream.tasks))

    def loss(self, task: int, batch: Batch) -> Tensor:
        return joined_loss(self.model, self.stream, len(self.stream.tasks), batch)


@dataclass
class NearestMean(FineTuning):
    """Train nothing, and predict the class whose mean feature is nearest by cosine."""

    def __post_init__(self) -> None:
        self.model.heads = cosine_heads(self.model.features, self.stream.head_sizes)
        for rows in self.model.heads.parameters():
            torch.nn.init.zeros_(rows)
        self.model.requires_grad_(False)

    def prepare(self, task: int, backbone_lr: float) -> Groups:
        return []

    def finish(self, task: int, seed: int) -> None:
        features, labels = self.engine.outputs(self.model.backbone, self.samples(task))
        (rows,) = self.model.heads[self.stream.heads(task)[-1]].parameters()
        # A cosine does not see a row's length, so the sum serves as the mean, and later domains add to it.
        members = functional.one_hot(labels - self.stream.first_label(task), len(rows))
        rows.add_((members.T.float() @ features.float()).to(rows))


def joined_tasks(stream: TaskStream, count: int) -> Samples:
    """The training samples of the first tasks, labelled by their place among the outputs of all heads."""
    parts = [task.train for task in stream.tasks[:count]]
    if stream.scenario != "task":
        return JoinedSamples(parts, [0] * count)
    return JoinedSamples(parts, [0, *itertools.accumulate(stream.head_sizes[: count - 1])])


def joined_loss(model: Classifier, stream: TaskStream, count: int, batch: Batch) -> Tensor:
    """The loss on a batch of `joined_tasks`."""
    inputs, labels = batch
    sizes = stream.head_sizes[:count]
    logits = model(inputs, range(len(sizes)))
    if stream.scenario == "task":
        # The task is given, so a sample's class competes only with those of its own head.
        head_of_class = torch.repeat_interleave(torch.tensor(sizes)).to(labels.device)
        logits = logits.masked_fill(head_of_class != head_of_class[labels, None], -math.inf)
    return functional.cross_entropy(logits, labels)


def refill(kept: list[int], capacity: int, arriving: range, seed: int) -> list[int]:
    """The reservoir after the samples numbered `arriving`, in which all so far are equally likely."""
    kept = list(kept)
    slots = np.random.default_rng(seed).integers(np.array(arriving) + 1)
    for number, slot in zip(arriving, slots.tolist(), strict=True):
        if len(kept) < capacity:
            kept.append(number)
        elif slot < capacity:
            kept[slot] = number
    return kept


@dataclass
class Replay(FineTuning):
    """Experience replay: each batch is joined by samples from a fixed-size memory of the earlier tasks.

    The memory holds the samples' numbers, so each is read unaugmented and augmented anew when drawn.
    """

    memory: int
    replayed: int | None = None
    kept: list[int] = field(default_factory=list, init=False)

    def samples(self, task: int) -> Samples:
        return joined_tasks(self.stream, task + 1)

    def epoch_size(self, task: int) -> int:
        return len(self.stream.tasks[task].train)

    def batch_indices(self, task: int, seed: int) -> Iterator[Tensor]:
        kept, first = torch.tensor(self.kept, dtype=torch.int64), self._numbers(task).start
        generator = torch.Generator().manual_seed(seed + 1)
        for indices in super().batch_indices(task, seed):
            drawn = torch.randperm(len(kept), generator=generator)[: self.replayed or len(indices)]
            yield torch.cat([first + indices, kept[drawn]])

    def loss(self, task: int, batch: Batch) -> Tensor:
        return joined_loss(self.model, self.stream, task + 1, batch)

    def finish(self, task: int, seed: int) -> None:
        self.kept = refill(self.kept, self.memory, self._numbers(task), seed)

    def state_dict(self) -> dict[str, Tensor]:
        return {"memory": torch.tensor(self.kept, dtype=torch.int64)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.kept = state["memory"].tolist()

    def _numbers(self, task: int) -> range:
        first = sum(self.epoch_size(earlier) for earlier in range(task))
        return range(first, first + self.epoch_size(task))


def prefixed(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in state.items()}


def unprefixed(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The part of a state dict that lies under the prefix."""
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
