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
    else:
        hub = library("huggingface_hub", "vision" if source.startswith("timm/") else "hf")
        place, file = "hf-hub", Path(hub.hf_hub_download(source, "config.json"))
    config = json.loads(file.read_text(encoding="utf-8"))
    return f"{place}:{source}" if "pretrained_cfg" in config and "model_type" not in config else None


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
            "network and that the model takes such data, or give a local folder."
        ) from error


@contextlib.contextmanager
def quiet(transformers: Any) -> Iterator[None]:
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
