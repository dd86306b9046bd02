"""A `NamedClassifier` as plain weights that need no layerkeep."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn

from layerkeep.apps.classifier.export.readme import readme
from layerkeep.apps.classifier.folder import stored
from layerkeep.apps.classifier.folder.manifest import BACKBONE
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.data.encoders import ImageEncoder, TextEncoder
from layerkeep.models import loading
from layerkeep.models.features import (
    agree,
    as_network,
    final_layer_name,
    is_linear,
    network_type,
    probe_values,
)
from layerkeep.models.new_folder import new_folder
from layerkeep.models.preprocessing import image_processor
from layerkeep.system.errors import LayerkeepError


@torch.no_grad()
def export_classifier(model: NamedClassifier, folder: Path) -> None:
    """One model of the backbone's library where that can hold the head, and else the two apart."""
    if not model.classes:
        raise LayerkeepError("The model has no classes yet. Teach it some with `layerkeep learn` first.")
    with new_folder(folder) as staging, torch.random.fork_rng(devices=[]):
        # The work is done on a copy, which is on the CPU and carries no hooks.
        scratch = staging / "scratch"
        stored.save_classifier(model, scratch)
        copy = stored.load_classifier(scratch)
        whole = _whole(copy, scratch)
        network = whole or _headless(copy, scratch)
        place = staging if whole else staging / BACKBONE
        _save(network, copy, place, {"label_names": copy.classes} if whole else {})
        if not whole:
            stored.save_head(copy, staging)
            write_classes(copy, staging)
        (staging / "README.md").write_text(readme(network, copy, bool(whole)), encoding="utf-8")
        shutil.rmtree(scratch)


def write_classes(model: NamedClassifier, folder: Path) -> None:
    (folder / "classes.json").write_text(json.dumps(model.classes, indent=2) + "\n", encoding="utf-8")


def _whole(model: NamedClassifier, saved: Path) -> nn.Module | None:
    """The library's own classifier with the model's head, if that gives the model's logits."""
    stored_as = network_type(model.backbone)
    if model.earlier_stage or not model.head.is_linear:
        return None
    if stored_as == "transformers" and model.kind == "text":
        return None  # text classifiers read one token, and this head the mean of all
    inputs = model.encoder(probe_values(model.encoder))
    if stored_as == "timm":
        network: Any = stored.load_classifier(saved).backbone
        network.reset_classifier(len(model.classes))
        layer = network.get_classifier()
        layers = layer if isinstance(layer, tuple) else (layer,)  # a distilled model averages two heads
    else:
        try:
            network, layer = _transformers_classifier(saved, model.kind, model.classes)
        except ValueError:  # the architecture has no such classifier
            return None
        layers = (layer,)
    fits = all(_fill(layer, model) for layer in layers) and agree(network.eval()(inputs), model(inputs))
    return network if fits else None


def _headless(model: NamedClassifier, saved: Path) -> nn.Module:
    if network_type(model.backbone) != "transformers-classifier":
        return model.backbone
    # Transformers insists on the final layer, so it gets one that hands on the features as they are.
    names = [f"feature {place}" for place in range(model.head_weight.shape[1])]
    network, layer = _transformers_classifier(saved, model.kind, names)
    nn.init.eye_(layer.weight)
    if layer.bias is not None:
        layer.bias.zero_()
    return network


def _transformers_classifier(saved: Path, kind: str, names: list[str]) -> tuple[nn.Module, Any]:
    """The saved backbone with a new final layer, and that layer."""
    source = str(saved / BACKBONE)
    config = loading.load_config(source)
    config.id2label = dict(enumerate(names))
    config.label2id = {name: place for place, name in enumerate(names)}
    # Unlike a backbone, it keeps its mask token, which Transformers would report missing at every load.
    model = loading.load_transformers(loading.auto_classifier(kind), source, config, dtype=torch.float32)
    return as_network(model, kind, is_classifier=True), model.get_submodule(final_layer_name(model))


def _fill(layer: Any, model: NamedClassifier) -> bool:
    if not is_linear(layer) or layer.weight.shape[1] < model.head_weight.shape[1]:
        return False
    # DINOv2's classifier also reads the mean of the patches, after the class token. Those columns stay zero.
    layer.weight.zero_().flatten(1)[:, : model.head_weight.shape[1]] = model.head_weight
    if layer.bias is not None:
        layer.bias.copy_(model.head_bias)
    return True


def _save(network: nn.Module, model: NamedClassifier, folder: Path, timm_config: dict[str, Any]) -> None:
    encoder = model.encoder
    if isinstance(encoder, TextEncoder):
        encoder.tokenizer.model_max_length = encoder.max_length
    stored.save_network(network, encoder, folder, **timm_config)
    if timm_config and network_type(network) == "timm":
        # Transformers refuses the number of classes among the arguments, as it passes that itself.
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        config.get("model_args", {}).pop("num_classes", None)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    if isinstance(encoder, ImageEncoder) and network_type(network) != "timm":
        image_processor(encoder).save_pretrained(folder)
