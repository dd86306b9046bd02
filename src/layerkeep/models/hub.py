"""What timm and Transformers models have in common, on the Hugging Face Hub or in a local folder."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from layerkeep.errors import LayerkeepError
from layerkeep.extras import library


def timm_name(source: str) -> str | None:
    """What `timm.create_model` calls the model, or None if it is one for Transformers."""
    if Path(source).is_dir():
        place, file = "local-dir", Path(source) / "config.json"
    elif Path(source).is_absolute() or source.startswith("."):
        raise LayerkeepError(f"There is no folder {source}. Give a model's folder, or its name on the Hub.")
    else:
        hub = library("huggingface_hub", "vision" if source.startswith("timm/") else "hf")
        place, file = "hf-hub", Path(hub.hf_hub_download(source, "config.json"))
    config = json.loads(file.read_text(encoding="utf-8"))
    if "pretrained_cfg" not in config or "model_type" in config:
        return None
    if place == "local-dir" and not any(Path(source).glob("*.safetensors")):
        raise LayerkeepError(
            f"{source} holds no safetensors file, and layerkeep opens no pickle. Save the weights as "
            "model.safetensors."
        )
    return f"{place}:{source}"


def load_transformers(kind: Any, source: str | None, label: str, **options: Any) -> Any:
    """`kind.from_pretrained`, which by itself would leave the weights that it cannot find random."""
    with _quiet(library("transformers", "hf")):
        model, report = kind.from_pretrained(
            source, use_safetensors=True, trust_remote_code=False, output_loading_info=True, **options
        )
    body = "" if model.base_model is model else f"{model.base_model_prefix}."
    missing = sorted(
        name
        for name in report["missing_keys"]
        if name.startswith(body) and "pooler." not in name and not name.endswith("mask_token")
    )
    if missing:
        raise LayerkeepError(
            f"{label} lacks {len(missing)} of the model's weights, such as {missing[0]}. Check that they "
            "were saved from this architecture, and not through a wrapper such as torch.compile."
        )
    return model


@contextlib.contextmanager
def explained_failure(source: str, kind: str) -> Iterator[None]:
    try:
        yield
    except LayerkeepError:
        raise
    except Exception as error:  # the hub, its HTTP client and both libraries each have their own kinds
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise LayerkeepError(
            f"Could not load the model {source!r} for {kind} data ({reason}). Check the name, the "
            "network, and that the model takes such data, or give a local folder."
        ) from error


@contextlib.contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Without the progress bar, and the report of the heads that were dropped or added."""
    logging = transformers.logging
    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()
