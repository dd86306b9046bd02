"""A pretrained model without its head, with its preprocessing."""

import zlib
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from layerkeep.data.encoders import ImageEncoder, TextEncoder
from layerkeep.models.features import feature_count
from layerkeep.models.loading import explained_load, load_backbone
from layerkeep.models.preprocessing import fit_encoder
from layerkeep.system.errors import LayerkeepError


@dataclass(frozen=True)
class Backbone:
    network: nn.Module
    encoder: ImageEncoder | TextEncoder
    features: int

    def checksum(self) -> str:
        """Of the matrices and kernels, which no renaming or change of the input size alters."""
        weights = [weight.detach() for weight in self.network.parameters() if weight.ndim in (2, 4)]
        return f"{sum(zlib.crc32(weight.contiguous().numpy().data) for weight in weights):x}"


def open_backbone(
    source: str,
    kind: str,
    *,
    weights: Path | None = None,
    image_size: int | None = None,
    max_length: int | None = 128,
) -> Backbone:
    """`source` is a Hub name, a folder, or a timm architecture."""
    with explained_load(source, kind, image_size):
        network = load_backbone(source, kind, weights)
        encoder = fit_encoder(network, source, kind, image_size, max_length)
        return Backbone(network, encoder, feature_count(network, encoder))


def reset_final_norm(network: nn.Module) -> None:
    norms = [module for module in network.modules() if isinstance(module, nn.LayerNorm)]
    if not norms:
        raise LayerkeepError("The backbone has no LayerNorm to reset. Remove model.reset_final_norm.")
    norms[-1].reset_parameters()
