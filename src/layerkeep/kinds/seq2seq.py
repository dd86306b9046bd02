"""Models with an encoder and a decoder, whose outputs lie along the labels and not along the input."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from layerkeep.kinds.kind import Kind, takes


class Seq2Seq(Kind):
    name = "model with an encoder and a decoder"
    endings = ("ForConditionalGeneration", "MTModel", "EncoderDecoderModel", "ForSpeechToText")
    writes_text = True
    likelihood = "masked-lm"

    @classmethod
    def owns(cls, architecture: str, config: Any) -> bool:
        return super().owns(architecture, config) and getattr(config, "is_encoder_decoder", False)

    def arguments(self, model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The model makes its decoder's inputs from the labels."""
        return dict(inputs) if takes(model, "labels") else super().arguments(model, inputs)

    def mask(self, batch: Mapping[str, Any]) -> None:
        """The batch's is the encoder's."""
