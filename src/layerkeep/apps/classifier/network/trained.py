"""A user's trained classifier, split into a backbone and its final linear layer."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from layerkeep.apps.classifier.heads.head import Head
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.data.encoders import TextEncoder
from layerkeep.data.readers.labels import class_name
from layerkeep.models import loading
from layerkeep.models.features import agree, as_network, cut_final_layer, is_linear, probe_values
from layerkeep.models.preprocessing import fit_encoder, image_encoder, open_processor
from layerkeep.system.errors import LayerkeepError

_Names = Sequence[Any] | Mapping[Any, Any]
_AS_BACKBONE = "Leave out --calibration to start from it as a backbone, and teach it its classes again."
_REMEDY = "Give --classes FILE, with one name a line in the order of the model's outputs."


@torch.no_grad()
def open_trained(
    source: str,
    kind: str,
    weights: Path | None,
    classes: Sequence[str] | None,
    image_size: int | None,
    max_length: int | None,
) -> NamedClassifier:
    """The classifier with its own classes, once it is shown to predict as it did."""
    if name := loading.timm_name(source, kind):
        network, names = _from_timm(source, name, weights, classes)
    else:
        network, names = _from_transformers(source, kind, weights, classes)
    encoder = fit_encoder(network.eval(), source, kind, image_size, max_length)
    inputs = encoder(probe_values(encoder))
    if kind == "image" and not name:
        _require_same_pixels(source)
    expected = _text_logits(network.model, encoder) if isinstance(encoder, TextEncoder) else network(inputs)
    layer = cut_final_layer(network)
    model = NamedClassifier(network, encoder)
    if not expected.isfinite().all():
        raise LayerkeepError(f"{source} puts out NaN or infinity. Give weights from before it diverged.")
    if is_linear(layer) and layer.weight.shape[1] == model.head_weight.shape[1]:
        bias = torch.zeros(len(names)) if layer.bias is None else layer.bias
        model.set_head(names, Head(layer.weight.flatten(1), bias))
        if agree(model(inputs), expected):
            return model
    raise LayerkeepError(
        f"The outputs of {source} are not those of one final linear layer on one vector of features, so "
        f"its classes cannot be kept. {_AS_BACKBONE}"
    )


def _from_timm(source: str, name: str, weights: Path | None, classes: _Names | None) -> tuple[Any, list[str]]:
    model = loading.load_timm(name, pretrained=weights is None)
    if weights:
        layer = model.pretrained_cfg["classifier"]
        rows = f"{layer if isinstance(layer, str) else layer[0]}.weight"
        model.reset_classifier(len(loading.read_weights(weights, model.state_dict()).get(rows, ())))
        loading.load_weights(model, weights)
    # The configuration's names are those of its own weights, and may not be those of other ones.
    own = None if weights else model.pretrained_cfg.get("label_names")
    return model, _class_names(str(weights or source), model.num_classes, own, classes)


def _from_transformers(
    source: str, kind: str, weights: Path | None, classes: _Names | None
) -> tuple[Any, list[str]]:
    auto, config = loading.auto_classifier(kind), loading.load_config(source)
    if weights and classes:
        config.id2label = dict(enumerate(classes))  # the source may be the model before its fine-tuning
    elif not weights:
        _require_classifier(source, config, auto.__name__.removeprefix("AutoModel"))
    names = _class_names(source, config.num_labels, config.id2label, classes)
    model = loading.load_for_training(auto, source, config, weights, may_lack=lambda *_: False)
    return as_network(model, kind, is_classifier=True), names


def _require_classifier(source: str, config: Any, task: str) -> None:
    if config.architectures and not any(task in name for name in config.architectures):
        raise LayerkeepError(
            f"{source} is a {config.architectures[0]}, so it has no classes to keep for this data. Give as "
            f"--model one that is {task}, or leave out --calibration to start from it as a backbone."
        )
    if config.problem_type in ("regression", "multi_label_classification"):
        raise LayerkeepError(
            f"{source} was trained for {config.problem_type}, and layerkeep gives each sample one class. "
            + _AS_BACKBONE
        )


def _text_logits(model: Any, encoder: TextEncoder) -> Tensor:
    """One text at a time, as the model's own tokenizer gives it, so that any effect of our padding shows."""
    tokenizer = encoder.tokenizer
    if model.config.pad_token_id is None:  # a decoder finds the end of a text in a batch by this
        padding = tokenizer.pad_token_id
        model.config.pad_token_id = tokenizer.eos_token_id if padding is None else padding
    options = {"truncation": True, "max_length": encoder.max_length, "return_tensors": "pt"}
    return torch.cat([model(**tokenizer(text, **options)).logits for text in probe_values(encoder)])


def _require_same_pixels(source: str) -> None:
    """A trained head is worthless on pixels that are scaled or ordered in another way."""
    encoder = image_encoder(source)
    image = probe_values(encoder)[0]
    ours, own = encoder([image]), open_processor(source)(Image.fromarray(image), return_tensors="pt")
    pixels = own["pixel_values"]
    # Libraries round a crop's place differently, which moves this smooth image by up to a pixel.
    if ours.shape != pixels.shape or (ours - pixels).abs().mean() > (0.05 + 2 / encoder.size) * pixels.std():
        raise LayerkeepError(
            f"The image processor of {source} does more than resize, crop and standardise, which is all "
            f"that layerkeep repeats. {_AS_BACKBONE}"
        )


def listed_names(listed: _Names) -> list[str]:
    """From a list or a mapping by place, in the order of the outputs. A missing name is empty."""
    if isinstance(listed, Mapping):
        by_place = {str(place): name for place, name in listed.items()}
        listed = [by_place.get(str(place), "") for place in range(len(by_place))]
    return ["" if name is None else class_name(str(name)) for name in listed]


def _class_names(source: str, count: int, own: _Names | None, given: _Names | None) -> list[str]:
    """`given` replaces the names in the model's `own` configuration."""
    if count < 2:
        raise LayerkeepError(
            f"{source} has {'one output' if count else 'no head'}, so it has no classes to keep. Give a "
            "classifier with an output for each class, or leave out --calibration to start from a backbone."
        )
    origin, listed = (source, own) if given is None else ("The list of classes", given)
    if listed is None:
        raise LayerkeepError(f"{source} does not name its {count} classes. {_REMEDY}")
    names = listed_names(listed)
    if len(names) != count:
        raise LayerkeepError(f"{origin} has {len(names)} names for the model's {count} outputs. {_REMEDY}")
    if "" in names:
        raise LayerkeepError(f"{origin} has no name for class {names.index('') + 1} of {count}. {_REMEDY}")
    if given is None and (placeholder := next((n for n in names if re.fullmatch(r"LABEL_\d+", n)), None)):
        raise LayerkeepError(f"{source} has placeholders such as {placeholder} for class names. {_REMEDY}")
    name, uses = Counter(names).most_common(1)[0]
    if uses > 1:
        raise LayerkeepError(f"{origin} names {uses} classes {name!r}, and names must differ. {_REMEDY}")
    return names
