"""The pretrained model that `layerkeep learn` starts from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import torch

from layerkeep.apps.classifier.folder.stored import require_storable
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.apps.classifier.network.trained import open_trained
from layerkeep.data.encoders import MAX_IMAGE_SIZE, MAX_TOKENS
from layerkeep.models.features import has_earlier_stage
from layerkeep.models.loading import explained_load, load_backbone
from layerkeep.models.preprocessing import fit_encoder
from layerkeep.system.errors import LayerkeepError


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
    require_storable(model)
    return model.eval()
