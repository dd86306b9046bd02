"""A pretrained model's own preprocessing, as an encoder."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from layerkeep.data.encoders import MAX_TOKENS, ImageEncoder, TextEncoder
from layerkeep.models.features import network_type
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.extras import library

PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
_LENGTH_WITHOUT_LIMIT = 512
_NO_LIMIT = 10**9
_CONVNEXT_SQUASHES_FROM = 384


def fit_encoder(
    network: Any, source: str, kind: str, size: int | None, max_length: int | None
) -> ImageEncoder | TextEncoder:
    """Make the network take images of `size`, or texts of `max_length`, and give its preprocessing."""
    if kind == "text":
        return text_encoder(source, network.model, max_length)
    if network_type(network) == "timm":
        encoder = timm_encoder(network)
        if size not in (None, encoder.size) and hasattr(network, "set_input_size"):
            network.set_input_size(img_size=(size, size))
    else:
        encoder = image_encoder(source)
        _resample_positions(network.model.base_model, size or encoder.size)
    return replace(encoder, size=size or encoder.size)


def timm_encoder(model: Any) -> ImageEncoder:
    config = library("timm", "vision").data.resolve_model_data_config(model)
    return ImageEncoder(
        config["input_size"][-1],
        tuple(config["mean"]),
        tuple(config["std"]),
        config["interpolation"],
        config["crop_pct"],
        keeps_aspect=config["crop_mode"] != "squash",
    )


def timm_data_config(encoder: ImageEncoder) -> dict[str, Any]:
    """The reverse of `timm_encoder`."""
    return {
        "input_size": (3, encoder.size, encoder.size),
        "mean": encoder.mean,
        "std": encoder.std,
        "interpolation": encoder.interpolation,
        "crop_pct": encoder.crop_share,
        "crop_mode": "center" if encoder.keeps_aspect else "squash",
    }


def open_processor(source: str) -> Any:
    return library("transformers", "hf").AutoImageProcessor.from_pretrained(source, trust_remote_code=False)


def open_whole_processor(source: str) -> Any:
    """One that holds a tokenizer, and what prepares images or audio."""
    return library("transformers", "hf").AutoProcessor.from_pretrained(source, trust_remote_code=False)


def image_encoder(source: str) -> ImageEncoder:
    processor = open_processor(source)
    shortest = processor.size.get("shortest_edge")
    size = resized = shortest or processor.size["height"]
    if getattr(processor, "do_center_crop", False):
        size = processor.crop_size["height"]
    share = getattr(processor, "crop_pct", None) or size / resized
    if type(processor).__name__.startswith("ConvNext") and size >= _CONVNEXT_SQUASHES_FROM:
        share, shortest = 1.0, None
    standardises = getattr(processor, "do_normalize", True)
    return ImageEncoder(
        size,
        tuple(processor.image_mean) if standardises else (0.0, 0.0, 0.0),
        tuple(processor.image_std) if standardises else (1.0, 1.0, 1.0),
        PILLOW_FILTERS[int(processor.resample)],
        share,
        keeps_aspect=bool(shortest),
    )


def image_processor(encoder: ImageEncoder) -> Any:
    """The reverse of `image_encoder`. BiT's processor has just these steps, so it serves any model."""
    side = int(encoder.size / encoder.crop_share)
    return library("transformers", "hf").BitImageProcessor(
        size={"shortest_edge": side} if encoder.keeps_aspect else {"height": side, "width": side},
        crop_size={"height": encoder.size, "width": encoder.size},
        resample=PILLOW_FILTERS.index(encoder.interpolation),
        image_mean=list(encoder.mean),
        image_std=list(encoder.std),
    )


def open_tokenizer(source: str) -> Any:
    tokenizer = library("transformers", "hf").AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # Where the files are missing, Transformers makes up a tokenizer to which every word is unknown.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise LayerkeepError(f"{source} holds no tokenizer. Add it with tokenizer.save_pretrained(FOLDER).")
    return tokenizer


def text_encoder(source: str, model: Any, max_length: int | None) -> TextEncoder:
    """Without `max_length`, it is the model's limit."""
    tokenizer = open_tokenizer(source)
    positions = getattr(model.config, "max_position_embeddings", 0)
    longest = min(tokenizer.model_max_length, positions) if positions > 0 else tokenizer.model_max_length
    if max_length is None:
        # RoBERTa and its kin count the positions from after the number of their padding.
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        if (padding := getattr(table, "padding_idx", None)) is not None:
            longest = min(longest, positions - padding - 1)
        max_length = min(longest, MAX_TOKENS) if longest < _NO_LIMIT else _LENGTH_WITHOUT_LIMIT
    if max_length > longest:
        raise LayerkeepError(
            f"{source} takes at most {longest} tokens. Lower --max-length (data.max_length in a recipe)."
        )
    if max_length <= (marks := tokenizer.num_special_tokens_to_add()):
        raise LayerkeepError(
            f"{source} adds {marks} tokens of its own, which leaves none for the text. Raise --max-length "
            "(data.max_length in a recipe)."
        )
    return TextEncoder(tokenizer, max_length)


@torch.no_grad()
def _resample_positions(model: Any, size: int) -> None:
    """Once, where the model would do so at every step and train a table for a size that it never sees."""
    embeddings: Any = getattr(model, "embeddings", None)
    needed = ("interpolate_pos_encoding", "cls_token", "position_embeddings")
    if any("relative_position_bias" in name for name, _ in model.named_parameters()):
        return  # those tables keep the size in the configuration, so this one must too
    if all(getattr(embeddings, name, None) is not None for name in needed):
        patches = embeddings.patch_embeddings.projection(torch.zeros(1, 3, size, size)).flatten(2).mT
        table = embeddings.interpolate_pos_encoding(torch.cat([embeddings.cls_token, patches], 1), size, size)
        embeddings.position_embeddings = nn.Parameter(
            table.clone(), embeddings.position_embeddings.requires_grad
        )
        model.config.image_size = size  # or the table would not load again
