"""A backbone and one linear head whose rows are known by their classes' names."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor, nn

from layerkeep.data.encoders import ImageEncoder, TextEncoder


class NamedClassifier(nn.Module):
    """Takes what `encoder` makes of images or texts, and gives a logit for each of `classes`."""

    def __init__(self, backbone: nn.Module, encoder: ImageEncoder | TextEncoder, features: int) -> None:
        super().__init__()
        self.backbone, self.encoder = backbone, encoder
        self.classes: list[str] = []
        # The head is computed from class statistics, so it is no parameter.
        self.head_weight: Tensor = nn.Buffer(torch.zeros(0, features))
        self.head_bias: Tensor = nn.Buffer(torch.zeros(0))

    @property
    def kind(self) -> Literal["image", "text"]:
        return "text" if isinstance(self.encoder, TextEncoder) else "image"

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(self.backbone(inputs), self.head_weight, self.head_bias)

    def set_head(self, classes: Iterable[str], weight: Tensor, bias: Tensor) -> None:
        self.classes = list(classes)
        self.head_weight = weight.detach().to(self.head_weight, copy=True)
        self.head_bias = bias.detach().to(self.head_bias, copy=True)
