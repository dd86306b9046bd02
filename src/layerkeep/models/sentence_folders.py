"""A model of sentence-transformers, whose folder lists the modules that follow its encoder."""

from pathlib import Path
from typing import Any

from layerkeep.models import loading, weight_files
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.extras import library

_MODULES = "modules.json"


def is_one(source: str) -> bool:
    if Path(source).exists():
        return (Path(source) / _MODULES).is_file()
    hub = library("huggingface_hub", "hf")
    try:
        return bool(hub.hf_hub_download(source, _MODULES))
    except hub.errors.EntryNotFoundError:
        return False


def load(source: str, dtype: Any) -> Any:
    weight_files.require_for_transformers(source, loading.load_config(source))
    for file in Path(source).glob("*/pytorch_model.bin"):
        if not file.with_name("model.safetensors").exists():
            raise LayerkeepError(
                f"{file} is a pickle, which layerkeep does not open. If you trust it, load the model once in "
                "sentence-transformers and save it again."
            )
    options = {
        "device": "cpu",
        "trust_remote_code": False,
        "model_kwargs": {"use_safetensors": True, "dtype": dtype},
    }
    with loading.quiet_transformers():
        return library("sentence_transformers", "embeddings").SentenceTransformer(source, **options)


def save(model: Any, folder: Path) -> None:
    """Without a model card, which would quote the data that it was trained on."""
    with loading.quiet_transformers():
        model.save_pretrained(str(folder), create_model_card=False)
