"""A `NamedClassifier` as a folder that opens offline.

The backbone is stored as timm or Transformers store theirs, since they keep that form loadable when
they change their modules.
"""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from layerkeep.apps.classifier.folder.manifest import BACKBONE, shared_beside
from layerkeep.apps.classifier.heads.head import Head
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.data.encoders import ImageEncoder, TextEncoder
from layerkeep.models import loading
from layerkeep.models.features import as_network, cut_final_layer, final_layer_name, network_type
from layerkeep.models.new_folder import explained_write, share_weights
from layerkeep.models.preprocessing import text_encoder, timm_data_config
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.extras import library

DESCRIPTION, HEAD = "classifier.json", "head.safetensors"


def save_classifier(model: NamedClassifier, folder: Path, shared_backbone: int | None = None) -> None:
    """In a model folder, the backbone lies among the files that the version `shared_backbone` shares."""
    with explained_write(folder):
        folder.mkdir(parents=True, exist_ok=True)
        backbone = _backbone_place(folder, shared_backbone)
        if shared_backbone is None or not backbone.exists():
            save_network(model.backbone, model.encoder, backbone)
        save_head(model, folder)
        share_weights(folder)
        description: dict[str, Any] = {
            "kind": model.kind,
            "network": network_type(model.backbone),
            "shared_backbone": shared_backbone,
            "earlier_stage": model.earlier_stage,
            "classes": model.classes,
            "encoder": _encoder_settings(model.encoder),
            # Both libraries carry on without some of their files, or take a pickle in their place.
            "backbone_files": sorted(file.name for file in backbone.iterdir()),
        }
        (folder / DESCRIPTION).write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")


def load_classifier(folder: Path) -> NamedClassifier:
    """On the CPU, in eval mode."""
    try:
        with torch.random.fork_rng(devices=[]):
            return _load(folder)
    except Exception as error:  # JSON, safetensors, tokenizers and both libraries each have their own kinds
        if isinstance(error, LayerkeepError) and isinstance(error.__cause__, ImportError):
            raise
        cause = f"The model in {folder} is damaged or incomplete ({loading.first_line(error)})"
        raise LayerkeepError(f"{cause}. Restore it from a copy.") from error


def stored_classes(folder: Path) -> list[str]:
    return list(json.loads((folder / DESCRIPTION).read_text(encoding="utf-8"))["classes"])


def save_head(model: NamedClassifier, folder: Path) -> None:
    head = model.head._asdict().items()
    save_file({name: tensor.contiguous() for name, tensor in head if tensor is not None}, folder / HEAD)


def save_network(network: Any, encoder: ImageEncoder | TextEncoder, folder: Path, **timm_config: Any) -> None:
    """As its library does, with the tokenizer."""
    if isinstance(encoder, ImageEncoder) and network_type(network) == "timm":
        with network.register_state_dict_post_hook(_make_contiguous):
            library("timm", "vision").models.save_for_hf(
                network, folder, timm_config, safe_serialization=True, data_config=timm_data_config(encoder)
            )
        return
    with loading.quiet_transformers():
        network.model.save_pretrained(folder)
    if isinstance(encoder, TextEncoder):
        encoder.tokenizer.save_pretrained(folder)
        for template in folder.glob("*.jinja"):  # a program, which only a chat needs
            template.unlink()
        shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)


def _make_contiguous(_module: nn.Module, state: dict[str, Tensor], *_: object) -> None:
    """safetensors refuses the weights of a model that was trained channels-last."""
    state.update({name: tensor.contiguous() for name, tensor in state.items()})


def _encoder_settings(encoder: ImageEncoder | TextEncoder) -> dict[str, Any]:
    if isinstance(encoder, TextEncoder):
        return {"max_length": encoder.max_length}
    return dataclasses.asdict(encoder)


def _backbone_place(folder: Path, shared_by: int | None) -> Path:
    root = folder if shared_by is None else shared_beside(folder.parent) / str(int(shared_by))
    return (root / BACKBONE).absolute()


def _load(folder: Path) -> NamedClassifier:
    description = json.loads((folder / DESCRIPTION).read_text(encoding="utf-8"))
    source, settings = _backbone_place(folder, description.get("shared_backbone")), description["encoder"]
    for name in description["backbone_files"]:
        if not (source / name).is_file():
            raise ValueError(f"{BACKBONE}/{name} is missing")
    kind = description["kind"]
    if description["network"] == "transformers-classifier":
        network = _load_headless_classifier(str(source), kind)
    else:
        network = loading.load_backbone(str(source), kind)
    if network_type(network) != description["network"]:
        raise ValueError(f"it names the unknown or wrong network {description['network']!r}")
    encoder: ImageEncoder | TextEncoder
    if kind == "text":
        encoder = text_encoder(str(source), network.model, settings["max_length"])
    else:
        tuples = {name: tuple(settings[name]) for name in ("mean", "std", "augment")}
        encoder = ImageEncoder(**settings | tuples)
    model = NamedClassifier(network, encoder, description.get("earlier_stage", False))
    features = sum(model.blocks)
    classes, head = description["classes"], Head(**load_file(folder / HEAD))
    rows, outputs = (len(classes), len(classes)) if head.members is None else head.members.shape
    if (*head.weight.shape, *head.bias.shape, outputs) != (rows, features, rows, len(classes)):
        raise ValueError(f"{HEAD} is not for {len(classes)} classes and {features} features")
    model.set_head(classes, head)
    return model.eval()


def _load_headless_classifier(source: str, kind: str) -> Any:
    def in_final_layer(model: Any, name: str) -> bool:
        return name.startswith(f"{final_layer_name(model)}.")

    auto, config = loading.auto_classifier(kind), loading.load_config(source)
    model = loading.load_for_training(auto, source, config, None, may_lack=in_final_layer)
    network = as_network(model, kind, is_classifier=True)
    cut_final_layer(network)
    return network
