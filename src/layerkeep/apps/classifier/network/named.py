"""A backbone with a head for named classes."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from layerkeep.apps.classifier.heads.head import Head
from layerkeep.data.encoders import ImageEncoder, TextEncoder
from layerkeep.data.examples import Examples
from layerkeep.models.features import feature_blocks, probe_values
from layerkeep.system.errors import LayerkeepError


class NamedClassifier(nn.Module):
    """Takes what `encoder` makes of images or texts, and gives a logit for each of `classes`.

    With `earlier_stage`, the head also reads the mean over the map of the backbone's last stage but one.
    """

    head_weight: Tensor
    head_bias: Tensor

    def __init__(
        self, backbone: nn.Module, encoder: ImageEncoder | TextEncoder, earlier_stage: bool = False
    ) -> None:
        super().__init__()
        self.backbone, self.encoder, self.earlier_stage = backbone.eval(), encoder, earlier_stage
        self.classes: list[str] = []
        with torch.no_grad():
            blocks = feature_blocks(backbone, encoder(probe_values(encoder)[:1]), earlier_stage)
        self.blocks = [block.shape[1] for block in blocks]
        # The head is computed from class statistics, so it is no parameter.
        for name, tensor in Head(torch.zeros(0, sum(self.blocks)), torch.zeros(0))._asdict().items():
            self.register_buffer(f"head_{name}", tensor)

    @property
    def head(self) -> Head:
        return Head(*(getattr(self, f"head_{name}") for name in Head._fields))

    @property
    def kind(self) -> Literal["image", "text"]:
        return "text" if isinstance(self.encoder, TextEncoder) else "image"

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head.logits(self.features(inputs))

    def features(self, inputs: Tensor) -> Tensor:
        return torch.cat(feature_blocks(self.backbone, inputs, self.earlier_stage), dim=1)

    @property
    def bits(self) -> int | None:
        return self.encoder.bits if isinstance(self.encoder, ImageEncoder) else None

    def as_input(self, examples: Examples) -> Examples:
        """With 16-bit images on the scale of those that the model has learned."""
        self.require_kind(examples.kind)
        return examples if examples.bits == self.bits else replace(examples, bits=self.bits)

    def keep_scale_of(self, examples: Examples) -> None:
        """Once they have been read."""
        if isinstance(self.encoder, ImageEncoder):
            self.encoder = replace(self.encoder, bits=examples.images.bits)

    def require_kind(self, kind: str) -> None:
        if kind != self.kind:
            raise LayerkeepError(
                f"The model takes {self.kind} data, and this is {kind} data. Give {self.kind} data, name "
                "its column with --input-column, or use another model folder."
            )

    def set_head(self, classes: Iterable[str], head: Head) -> None:
        self.classes, like = list(classes), self.head_weight
        for name, tensor in head._asdict().items():
            setattr(self, f"head_{name}", None if tensor is None else tensor.detach().to(like, copy=True))
