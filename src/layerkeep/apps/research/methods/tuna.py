"""TUNA (Wang et al. 2025): an adapter for each task, chosen by entropy, and one fused from them all."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from layerkeep.apps.research.methods.adapters import AdaptedBackbone
from layerkeep.apps.research.methods.alignment import AligningMethod
from layerkeep.apps.research.methods.baselines import Groups
from layerkeep.data.samples import Batch
from layerkeep.layers import Layer
from layerkeep.models.classifier import cosine_heads
from layerkeep.schedules import layer_weights, relative_to_median

_UNIVERSAL = -1


def overlap(new: Tensor, earlier: Sequence[Tensor]) -> Tensor:
    """The sum of the absolute dot products between the columns of up-projections, each [width, rank]."""
    return (new.T @ torch.cat(list(earlier), dim=1)).abs().sum()


def fuse(versions: Tensor) -> Tensor:
    """Along the first dimension: the sign of the sum, times the largest magnitude that has this sign."""
    sign = versions.sum(0).sign()
    return sign * (versions * sign).amax(0)


def most_certain(probabilities: Tensor) -> Tensor:
    """Of [adapters, samples, classes], each sample's row of the lowest entropy."""
    chosen = torch.special.entr(probabilities).sum(2).argmin(0)
    return probabilities.take_along_dim(chosen[None, :, None], dim=0)[0]


@dataclass
class Tuna(AligningMethod):
    rank: int
    orthogonality: float

    def __post_init__(self) -> None:
        self.backbone = AdaptedBackbone(self.model.backbone, len(self.stream.tasks) + 1, self.rank)
        self.model.backbone = self.backbone
        self.model.heads = cosine_heads(self.model.features, self.stream.head_sizes)
        self.blocks = [Layer(f"block {depth}", depth, ()) for depth in range(1, self.backbone.depth + 1)]
        self.weights = layer_weights(self.schedule, self.blocks)

    def prepare(self, task: int, backbone_lr: float) -> Groups:
        self.weights = layer_weights(self.schedule, self.blocks, relative_to_median(self.eigenvalues))
        self.model.train().requires_grad_(False)
        self.backbone.network.eval()
        self.backbone.active = task
        return [
            {"params": list(self.backbone.sets[task].requires_grad_().parameters()), "lr": backbone_lr},
            {"params": list(self.model.heads[task].requires_grad_().parameters())},
        ]

    def loss(self, task: int, batch: Batch) -> Tensor:
        loss = super().loss(task, batch)
        if task == 0 or not self.orthogonality:
            return loss
        by_block = zip(*(self.backbone.adapters(each) for each in range(task + 1)), strict=True)
        for weight, (*earlier, new) in zip(self.weights.values(), by_block, strict=True):
            term = overlap(new.up.weight, [adapter.up.weight for adapter in earlier])
            loss = loss + self.orthogonality * weight * term
        return loss

    def finish(self, task: int, seed: int) -> None:
        self.model.heads.requires_grad_(False)
        self._measure(
            task, {block.name: [f"backbone.sets.{task}.{block.depth - 1}"] for block in self.blocks}
        )
        learned = [adapters.state_dict() for adapters in self.backbone.sets[: task + 1]]
        self.backbone.sets[_UNIVERSAL].load_state_dict(
            {name: fuse(torch.stack([state[name] for state in learned])) for name in learned[0]}
        )
        self._align(self.model.heads.requires_grad_(), task, seed)

    def scores(self, task: int, learned: int, inputs: Tensor) -> Tensor:
        def probabilities(adapters: int) -> Tensor:
            self.backbone.active = adapters
            logits: Tensor = self.model(inputs, range(learned))
            return logits.float().softmax(1)

        by_task = torch.stack([probabilities(each) for each in range(learned)])
        # The universal adapter of one task is that task's own.
        return most_certain(by_task) + (probabilities(_UNIVERSAL) if learned > 1 else by_task[0])
