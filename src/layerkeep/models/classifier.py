"""A shared backbone with linear heads."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn


class Classifier(nn.Module):
    def __init__(self, backbone: nn.Module, features: int, head_sizes: Sequence[int]) -> None:
        super().__init__()
        self.backbone = backbone
        self.heads = nn.ModuleList(nn.Linear(features, classes) for classes in head_sizes)

    def forward(self, inputs: Tensor, heads: Iterable[int] | None = None) -> Tensor:
        """The logits of `heads` side by side; by default, of all heads."""
        features = self.backbone(inputs)
        chosen = range(len(self.heads)) if heads is None else heads
        logits: list[Tensor] = [self.heads[index](features) for index in chosen]
        return logits[0] if len(logits) == 1 else torch.cat(logits, dim=1)
