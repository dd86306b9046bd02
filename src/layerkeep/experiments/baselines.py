"""The baseline methods. A method says what the training loop trains, on what, and with which loss."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from layerkeep.data.samples import Batch, JoinedSamples, Samples
from layerkeep.data.streams import TaskStream
from layerkeep.models.classifier import Classifier


class FineTuning:
    """Train every weight on each task in turn. Other methods override the parts in which they differ."""

    def __init__(self, model: Classifier, stream: TaskStream) -> None:
        self.model = model
        self.stream = stream

    def learned_after(self, task: int) -> int:
        """How many tasks are known once the training that starts at `task` ends."""
        return task + 1

    def prepare(self, task: int) -> list[nn.Parameter] | list[dict[str, Any]]:
        """Ready the model for training, and return the parameters or groups for the optimizer."""
        self.model.train()
        return list(self.model.parameters())

    def samples(self, task: int) -> Samples:
        return self.stream.tasks[task].train

    def loss(self, task: int, batch: Batch) -> Tensor:
        inputs, labels = batch
        return functional.cross_entropy(self.model(inputs, self.stream.heads(task)), labels)

    def logits(self, task: int, learned: int, inputs: Tensor) -> Tensor:
        """Predict for `task` when `learned` tasks are known."""
        logits: Tensor = self.model(inputs, self.stream.heads(task, learned))
        return logits


class FrozenBackbone(FineTuning):
    """Train the backbone on the first task only, and from then on the heads alone."""

    def prepare(self, task: int) -> list[nn.Parameter] | list[dict[str, Any]]:
        if task == 0:
            return super().prepare(task)
        self.model.train()
        self.model.backbone.eval().requires_grad_(False)
        return list(self.model.heads.parameters())


class JointTraining(FineTuning):
    """Train once on all tasks together: what could be had if old data were kept."""

    def learned_after(self, task: int) -> int:
        return len(self.stream.tasks)

    def samples(self, task: int) -> Samples:
        parts = [each.train for each in self.stream.tasks]
        if self.stream.scenario != "task":
            return JoinedSamples(parts, [0] * len(parts))
        return JoinedSamples(parts, [0, *itertools.accumulate(self.stream.head_sizes[:-1])])

    def loss(self, task: int, batch: Batch) -> Tensor:
        inputs, labels = batch
        logits = self.model(inputs)
        if self.stream.scenario == "task":
            # The task is given, so a sample's class competes only with those of its own head.
            head_of_class = torch.repeat_interleave(torch.tensor(self.stream.head_sizes)).to(labels.device)
            logits = logits.masked_fill(head_of_class != head_of_class[labels, None], -math.inf)
        return functional.cross_entropy(logits, labels)


METHODS = {"finetune": FineTuning, "frozen": FrozenBackbone, "joint": JointTraining}
