"""A backbone with a head for each task."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

_COSINE_SCALE = 20.0


class CosineHead(nn.Linear):
    """The cosine between the features and each class's row, times a fixed scale."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__(features, classes, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        rows = functional.normalize(self.weight, dim=1)
        return _COSINE_SCALE * functional.linear(functional.normalize(features, dim=1), rows)


class Classifier(nn.Module):
    """A shared backbone with a head for each task."""

    def __init__(self, backbone: nn.Module, features: int, head_sizes: Sequence[int]) -> None:
        super().__init__()
        self.backbone = backbone
        self.features = features
        self.heads = nn.ModuleList(nn.Linear(features, classes) for classes in head_sizes)

    def forward(self, inputs: Tensor, heads: Iterable[int] | None = None) -> Tensor:
        """The logits of `heads` side by side; by default, of all heads."""
        chosen = range(len(self.heads)) if heads is None else heads
        return side_by_side(self.heads, chosen, self.backbone(inputs))


def side_by_side(heads: nn.ModuleList, chosen: Iterable[int], features: Tensor) -> Tensor:
    logits: list[Tensor] = [heads[index](features) for index in chosen]
    return logits[0] if len(logits) == 1 else torch.cat(logits, dim=1)


def cosine_heads(features: int, head_sizes: Sequence[int]) -> nn.ModuleList:
    return nn.ModuleList(CosineHead(features, classes) for classes in head_sizes)
