"""A repaired or merged model as a folder that its own library opens. It appears whole or not at all."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_model

from layerkeep.adapters.variants import is_peft
from layerkeep.apps.classifier.export import weights as export
from layerkeep.models import loading, sentence_folders
from layerkeep.models.checkpoints import Checkpoint
from layerkeep.models.new_folder import new_folder, require_empty
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.extras import library

_OFFLOADED_SHARD = "2GB"


def require_free(out: Path, inputs: Iterable[str]) -> None:
    """Before the work, which may take long."""
    require_empty(out)
    for source in inputs:
        if Path(source).is_dir() and out.resolve().is_relative_to(Path(source).resolve()):
            raise LayerkeepError(
                f"{out} lies inside {source}, which must not change. Give --out another place."
            )
    nearest = next(parent for parent in out.resolve().parents if parent.exists())
    if not out.exists() and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise LayerkeepError(f"Cannot make a folder in {nearest}. Give --out another place.")


def write_checkpoint(model: Any, like: Checkpoint, out: Path) -> None:
    """With the configuration and the preprocessing of `like`."""
    is_adapter = is_peft(model)
    if not is_adapter and like.library != "transformers":
        model = model.cpu()
    if like.library == "layerkeep" and not is_adapter:
        export.export_classifier(model, out)
        return
    with new_folder(out) as folder:
        if is_adapter:
            model.save_pretrained(folder, save_embedding_layers=like.adapter_has_embeddings)
        elif like.library == "sentence-transformers":
            sentence_folders.save(model.to(like.stored_dtype), folder)
        elif like.library == "transformers":
            with loading.quiet_transformers():
                if any(value.is_meta for value in model.parameters()):  # offloaded, and read a file at a time
                    model.save_pretrained(folder, max_shard_size=_OFFLOADED_SHARD)
                elif like.stored_dtype in (None, model.dtype):
                    model.save_pretrained(folder)
                else:
                    model.to(like.stored_dtype).save_pretrained(folder)
        else:
            save_model(model, str(folder / "model.safetensors"))
            if like.library == "timm":
                (folder / "config.json").write_text(_timm_config(model, like.source), encoding="utf-8")
        if like.processor is not None:
            like.processor.save_pretrained(folder)


def _timm_config(model: Any, source: str) -> str:
    """The checkpoint's own, which may hold arguments that the model does not keep."""
    file = Path(source) / "config.json"
    if not file.exists():
        file = Path(library("huggingface_hub", "vision").hf_hub_download(source, "config.json"))
    config = json.loads(file.read_text(encoding="utf-8")) | {"num_classes": model.num_classes}
    if "num_classes" in config.get("model_args", {}):
        config["model_args"]["num_classes"] = model.num_classes
    own = {
        key: model.pretrained_cfg[key] for key in loading.TIMM_PREPROCESSING if key in model.pretrained_cfg
    }
    config["pretrained_cfg"] |= own
    if names := model.pretrained_cfg.get("label_names"):
        config["label_names"] = names
    return json.dumps(config, indent=2) + "\n"
