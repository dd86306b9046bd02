"""Transformers models as networks from an encoder's batch to one feature vector a sample."""

import inspect
from typing import Any

import numpy as np
from torch import Tensor, nn

from layerkeep.data.encoders import PADDING, ImageEncoder, TextEncoder


class ImageFeatures(nn.Module):
    """A Transformers vision model's class token, or else its pooled output."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.has_class_token = hasattr(getattr(model, "embeddings", None), "cls_token")
        # Without this, ViT refuses any size but the one in its configuration.
        takes_flag = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if takes_flag else {}

    def forward(self, images: Tensor) -> Tensor:
        return self.pooled(self.model(pixel_values=images, **self.options)).flatten(1)

    def pooled(self, outputs: Any) -> Tensor:
        features: Tensor = outputs.last_hidden_state[:, 0] if self.has_class_token else outputs.pooler_output
        return features


class TextFeatures(nn.Module):
    """The mean of a Transformers model's last hidden states over a text's tokens."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        present = tokens != PADDING
        width = max(1, int(present.sum(1).max()))
        tokens, present = tokens[:, :width], present[:, :width]
        tokens = tokens.masked_fill(~present, self.model.config.pad_token_id or 0)
        return self.pooled(self.model(input_ids=tokens, attention_mask=present.long()), present)

    def pooled(self, outputs: Any, present: Tensor) -> Tensor:
        states: Tensor = outputs.last_hidden_state
        return (states * present[..., None]).sum(1) / present.sum(1, keepdim=True).clamp(min=1)


class ImageLogits(ImageFeatures):
    """What a Transformers image classifier puts out: its features, once its final layer is cut off."""

    def pooled(self, outputs: Any) -> Tensor:
        logits: Tensor = outputs.logits
        return logits


class TextLogits(TextFeatures):
    """The same for a text classifier."""

    def pooled(self, outputs: Any, present: Tensor) -> Tensor:
        logits: Tensor = outputs.logits
        return logits


def probe_values(encoder: ImageEncoder | TextEncoder) -> list[Any]:
    """Two texts of different lengths, or two smooth images, to try a network on."""
    if isinstance(encoder, TextEncoder):
        return ["a", "a text that is longer"]
    rows, columns = np.mgrid[:60, :80]
    image = np.stack([4 * rows, 3 * columns, 40 + 0 * rows], axis=2).astype(np.uint8)
    return [image, 255 - image]
