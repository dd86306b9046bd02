"""Pretrained networks without their heads: one feature vector a sample, with their own preprocessing."""

import inspect
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from layerkeep.data.encoders import PADDING, ImageEncoder, TextEncoder
from layerkeep.errors import LayerkeepError
from layerkeep.extras import library
from layerkeep.models.checkpoints import load_weights, read_weights
from layerkeep.models.hub import explained_failure, load_transformers, timm_name

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}


@dataclass(frozen=True)
class Backbone:
    network: nn.Module
    encoder: ImageEncoder | TextEncoder
    features: int

    def checksum(self) -> str:
        """Of the matrices and kernels, which no renaming or change of the input size alters."""
        weights = [weight.detach() for weight in self.network.parameters() if weight.ndim in (2, 4)]
        return f"{sum(zlib.crc32(weight.contiguous().numpy().data) for weight in weights):x}"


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
        outputs = self.model(pixel_values=images, **self.options)
        features: Tensor = outputs.last_hidden_state[:, 0] if self.has_class_token else outputs.pooler_output
        return features.flatten(1)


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
        states: Tensor = self.model(input_ids=tokens, attention_mask=present.long()).last_hidden_state
        return (states * present[..., None]).sum(1) / present.sum(1, keepdim=True).clamp(min=1)


def open_backbone(
    source: str,
    kind: str,
    *,
    weights: Path | None = None,
    image_size: int | None = None,
    max_length: int = 128,
) -> Backbone:
    """`source` is a Hub name, a folder, or a timm architecture. No code from a checkpoint is run."""
    encoder: ImageEncoder | TextEncoder
    with explained_failure(source, f"{image_size} px {kind}" if image_size else kind):
        name = timm_name(source) if "/" in source or Path(source).is_dir() else _timm_architecture(source)
        if name and kind == "text":
            raise LayerkeepError(f"{source} takes images, and the data is text. Choose a text model.")
        if name:
            network, encoder = _from_timm(name, weights, image_size)
        elif kind == "text":
            network, encoder = _text_model(source, weights, max_length)
        else:
            network, encoder = _image_model(source, weights, image_size)
        blank = "a" if kind == "text" else torch.zeros(8, 8, dtype=torch.uint8).numpy()
        with torch.no_grad():
            features = network.eval()(encoder([blank])).shape[1]
    return Backbone(network, encoder, features)


def reset_final_norm(network: nn.Module) -> None:
    norms = [module for module in network.modules() if isinstance(module, nn.LayerNorm)]
    if not norms:
        raise LayerkeepError("The backbone has no LayerNorm to reset. Remove model.reset_final_norm.")
    norms[-1].reset_parameters()


def _timm_architecture(source: str) -> str:
    if not library("timm", "vision").is_model(source):
        raise LayerkeepError(
            f"{source!r} is neither a folder nor a timm architecture. "
            "A Hub model needs its full name, as in 'facebook/dinov2-small'."
        )
    return source


def _from_timm(name: str, weights: Path | None, size: int | None) -> tuple[nn.Module, ImageEncoder]:
    timm = library("timm", "vision")
    model = timm.create_model(name, pretrained=weights is None)
    model.reset_classifier(0)
    if weights:
        load_weights(model, weights)
    config = timm.data.resolve_model_data_config(model)
    own_size = config["input_size"][-1]
    if size not in (None, own_size) and hasattr(model, "set_input_size"):
        model.set_input_size(img_size=(size, size))
    return model, ImageEncoder(
        size or own_size,
        tuple(config["mean"]),
        tuple(config["std"]),
        config["interpolation"],
        config["crop_pct"],
        keeps_aspect=config["crop_mode"] != "squash",
    )


def _transformers_model(source: str, weights: Path | None, input_name: str) -> Any:
    transformers = library("transformers", "hf")
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    if hasattr(config, "mask_ratio"):
        config.mask_ratio = 0.0  # a masked autoencoder would hide patches at random, also in eval mode
    options = {"config": config, "dtype": torch.float32}
    if weights:
        # Transformers renames some stored weights, so it does the loading.
        with torch.device("meta"):
            outline = transformers.AutoModel.from_config(config, trust_remote_code=False)
        stored = read_weights(weights, outline.state_dict())
        model = load_transformers(type(outline), None, str(weights), state_dict=stored, **options)
    else:
        model = load_transformers(transformers.AutoModel, source, source, **options)
    if model.main_input_name != input_name:
        raise ValueError(f"it takes {model.main_input_name}")
    # A pooler with weights is a head of the pretraining, and a mask token serves only that.
    if isinstance(getattr(model, "pooler", None), nn.Module) and list(model.pooler.parameters()):
        model.pooler = None
    if hasattr(getattr(model, "embeddings", None), "mask_token"):
        model.embeddings.mask_token = None
    return model


def _text_model(source: str, weights: Path | None, max_length: int) -> tuple[nn.Module, TextEncoder]:
    model = _transformers_model(source, weights, "input_ids")
    tokenizer = library("transformers", "hf").AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    longest = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", max_length))
    if max_length > longest:
        raise LayerkeepError(f"{source} takes at most {longest} tokens. Lower data.max_length.")
    return TextFeatures(model), TextEncoder(tokenizer, max_length)


def _image_model(source: str, weights: Path | None, size: int | None) -> tuple[nn.Module, ImageEncoder]:
    model = _transformers_model(source, weights, "pixel_values")
    processor = library("transformers", "hf").AutoImageProcessor.from_pretrained(
        source, trust_remote_code=False
    )
    shortest = processor.size.get("shortest_edge")
    own_size = resized = shortest or processor.size["height"]
    if getattr(processor, "do_center_crop", False):
        own_size = processor.crop_size["height"]
    encoder = ImageEncoder(
        size or own_size,
        tuple(processor.image_mean),
        tuple(processor.image_std),
        _PILLOW_FILTERS[int(processor.resample)],
        getattr(processor, "crop_pct", None) or own_size / resized,
        keeps_aspect=bool(shortest),
    )
    _resample_positions(getattr(model, "embeddings", None), encoder.size)
    return ImageFeatures(model), encoder


@torch.no_grad()
def _resample_positions(embeddings: Any, size: int) -> None:
    """Once, where the model would do so at every step and train a table for a size that it never sees."""
    needed = ("interpolate_pos_encoding", "cls_token", "position_embeddings")
    if all(getattr(embeddings, name, None) is not None for name in needed):
        patches = embeddings.patch_embeddings.projection(torch.zeros(1, 3, size, size)).flatten(2).mT
        table = embeddings.interpolate_pos_encoding(torch.cat([embeddings.cls_token, patches], 1), size, size)
        embeddings.position_embeddings = nn.Parameter(
            table.clone(), embeddings.position_embeddings.requires_grad
        )
