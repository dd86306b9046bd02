"""The pretrained model that `layerkeep learn` starts from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch

from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.apps.classifier.network.trained import open_trained
from layerkeep.data.encoders import MAX_IMAGE_SIZE, MAX_TOKENS, ImageEncoder
from layerkeep.models.features import has_earlier_stage, network_type
from layerkeep.models.loading import explained_load, load_backbone
from layerkeep.models.preprocessing import fit_encoder, timm_data_config
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.extras import library


def open_classifier(
    source: str,
    kind: Literal["image", "text"],
    *,
    keep_classes: bool = False,
    weights: Path | None = None,
    classes: Sequence[str] | None = None,
    image_size: int | None = None,
    max_length: int | None = None,
) -> NamedClassifier:
    """A pretrained backbone with no classes, or with `keep_classes` a trained classifier, in eval mode."""
    if classes is not None and not keep_classes:
        raise LayerkeepError(
            "--classes names the outputs of a classifier whose classes are kept, and this model starts "
            "without any. Add --calibration to keep them, or leave out --classes."
        )
    if kind == "text" and image_size is not None:
        raise LayerkeepError("--image-size is for images, and the data is text. Leave it out.")
    if kind == "image" and max_length is not None:
        raise LayerkeepError("--max-length is for text, and the data is images. Leave it out.")
    if image_size is not None and not 1 <= image_size <= MAX_IMAGE_SIZE:
        raise LayerkeepError(
            f"--image-size is {image_size}. Give the side of an image in pixels, at most {MAX_IMAGE_SIZE}."
        )
    if max_length is not None and max_length > MAX_TOKENS:
        raise LayerkeepError(f"--max-length is {max_length}. Give at most {MAX_TOKENS} tokens.")
    with torch.random.fork_rng(devices=[]), explained_load(source, kind, image_size):
        if keep_classes:
            model = open_trained(source, kind, weights, classes, image_size, max_length)
        else:
            network = load_backbone(source, kind, weights)
            encoder = fit_encoder(network, source, kind, image_size, max_length)
            model = NamedClassifier(network, encoder, has_earlier_stage(network, encoder))
    _require_storable(model)
    return model.eval()


def _require_storable(model: NamedClassifier) -> None:
    """Before any training. timm runs some models at a size at which it refuses to save them."""
    if isinstance(model.encoder, ImageEncoder) and network_type(model.backbone) == "timm":
        resolve = library("timm", "vision").data.resolve_input_data_config
        try:
            resolve(model.backbone, args=timm_data_config(model.encoder))
        except ValueError as error:
            raise LayerkeepError(
                f"timm cannot store this model ({error}). Leave out --image-size, or choose another --model."
            ) from error
