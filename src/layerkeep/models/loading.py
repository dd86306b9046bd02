"""The one loader: from a Hub name, a folder or a timm architecture to that library's model.

It runs no code from a checkpoint, and opens no pickle.
"""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from layerkeep.kinds.classifier import Classifier
from layerkeep.models import weight_files
from layerkeep.models.features import as_network
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.extras import library

TIMM_PREPROCESSING = ("input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std")
"""The keys of a timm model's `pretrained_cfg` that say how it takes an image."""


def timm_name(source: str, kind: str) -> str | None:
    """What `timm.create_model` calls the model, or None if it is one for Transformers."""
    path = Path(source)
    if path.is_dir():
        name = f"local-dir:{source}" if _is_timm(path / "config.json") else None
    elif "/" not in source:
        if not library("timm", "vision").is_model(name := source):
            raise LayerkeepError(
                f"{source!r} is neither a folder nor a timm architecture. "
                "A Hub model needs its full name, as in 'facebook/dinov2-small'."
            )
    elif path.is_absolute() or source.startswith("."):
        raise LayerkeepError(f"There is no folder {source}. Give a model's folder, or its name on the Hub.")
    else:
        hub = library("huggingface_hub", "vision" if source.startswith("timm/") else "hf")
        name = f"hf-hub:{source}" if _is_timm(Path(hub.hf_hub_download(source, "config.json"))) else None
    if name and kind == "text":
        raise LayerkeepError(f"{source} takes images, and the data is text. Give images, or a text model.")
    return name


def _is_timm(config_file: Path) -> bool:
    config = json.loads(config_file.read_text(encoding="utf-8"))
    return "pretrained_cfg" in config and "model_type" not in config


def load_backbone(source: str, kind: str, weights: Path | None = None) -> Any:
    """The network without any head, which gives one feature vector a sample."""
    if name := timm_name(source, kind):
        model = load_timm(name, pretrained=weights is None)
        model.reset_classifier(0)
        if weights:
            load_weights(model, weights)
        return model
    model = load_for_training(library("transformers", "hf").AutoModel, source, load_config(source), weights)
    if model.main_input_name != ("input_ids" if kind == "text" else "pixel_values"):
        raise ValueError(f"it takes {model.main_input_name}")
    # A pooler with weights is a head of the pretraining.
    if isinstance(getattr(model, "pooler", None), nn.Module) and list(model.pooler.parameters()):
        model.pooler = None
    return as_network(model, kind, is_classifier=False)


def load_timm(name: str, pretrained: bool) -> Any:
    if pretrained:
        weight_files.require_for_timm(name)
    return library("timm", "vision").create_model(name, pretrained=pretrained)


def load_config(source: str) -> Any:
    config = library("transformers", "hf").AutoConfig.from_pretrained(source, trust_remote_code=False)
    if hasattr(config, "mask_ratio"):
        config.mask_ratio = 0.0  # a masked autoencoder would hide patches at random, also in eval mode
    return config


def auto_classifier(kind: str) -> Any:
    return getattr(library("transformers", "hf"), Classifier(None).auto_class(kind))


def outside_body(model: Any, name: str) -> bool:
    body = "" if model.base_model is model else f"{model.base_model_prefix}."
    return not name.startswith(body) or "pooler." in name


def load_transformers(
    auto: Any,
    source: str,
    config: Any,
    weights: Path | None = None,
    may_lack: Callable[[Any, str], bool] = outside_body,
    **options: Any,
) -> Any:
    """`auto.from_pretrained`, which by itself would leave the weights that it cannot find random."""
    options |= {"config": config, "use_safetensors": True, "trust_remote_code": False}
    if weights:
        # Transformers renames some stored weights, so it does the loading.
        with torch.device("meta"):
            outline = auto.from_config(config, trust_remote_code=False)
        auto, options["state_dict"] = type(outline), read_weights(weights, outline.state_dict())
    else:
        weight_files.require_for_transformers(source, config)
    with quiet_transformers():
        model, report = auto.from_pretrained(None if weights else source, output_loading_info=True, **options)
    missing = sorted(
        name for name in report["missing_keys"] if not (name.endswith("mask_token") or may_lack(model, name))
    )
    if missing:
        raise LayerkeepError(
            f"{weights or source} lacks {len(missing)} of the model's weights, such as {missing[0]}. Check "
            "that they were saved from this architecture, and not through a wrapper such as torch.compile."
        )
    return model


def load_for_training(auto: Any, source: str, config: Any, weights: Path | None, **options: Any) -> Any:
    """A Transformers model in float32, with weights of its own and none that only pretraining uses."""
    model = load_transformers(auto, source, config, weights, dtype=torch.float32, **options)
    # Transformers leaves them mapped to a file that may go away, where their alignment alters the rounding.
    for tensor in model.state_dict(keep_vars=True).values():
        tensor.data = tensor.data.clone()
    if hasattr(getattr(model.base_model, "embeddings", None), "mask_token"):
        model.base_model.embeddings.mask_token = None
    return model


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


@contextlib.contextmanager
def explained_error(failure: str, remedy: str) -> Iterator[None]:
    """The Hub, its HTTP client, safetensors and both libraries each raise their own kinds of error."""
    try:
        yield
    except LayerkeepError:
        raise
    except Exception as error:
        if refusal := weight_files.refusal_by_hub(error):
            raise LayerkeepError(f"{failure}. {refusal}") from error
        raise LayerkeepError(f"{failure} ({first_line(error)}). {remedy}") from error


def explained_load(source: str, kind: str, size: int | None = None) -> AbstractContextManager[None]:
    return explained_error(
        f"Could not load the model {source!r} for {f'{size} px {kind}' if size else kind} data",
        "Check the name, the network, and that the model takes such data, or give a local folder.",
    )


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without the progress bar, and the report of the heads that were dropped or added."""
    logging = library("transformers", "hf").logging
    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()


def read_weights(path: Path, names: Collection[str]) -> dict[str, Tensor]:
    """The tensors under the prefix that gives the most of `names`, without that prefix."""
    try:
        stored = load_file(path)
    except OSError as error:
        raise LayerkeepError(f"Cannot read the weights {path} ({error}). Check the path.") from error
    except SafetensorError as error:
        raise LayerkeepError(
            f"{path} is not a safetensors file ({error}). A PyTorch checkpoint is a pickle, which layerkeep "
            "does not open. If you trust it, convert it once: "
            "safetensors.torch.save_file(torch.load(PATH, 'cpu')['state_dict'], 'weights.safetensors')."
        ) from error
    prefix = _prefix(names, stored)
    return {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}


def load_weights(model: nn.Module, path: Path) -> None:
    """Every weight of `model` must be in the file. Heads and the like are left out."""
    wanted = model.state_dict()
    stored = read_weights(path, wanted)
    for name, tensor in wanted.items():
        found = stored.get(name)
        if found is None or found.shape != tensor.shape:
            fault = "lacks it" if found is None else f"has the shape {tuple(found.shape)}"
            raise LayerkeepError(
                f"The backbone needs {name} of shape {tuple(tensor.shape)}, and {path} {fault}. "
                "Give as the model the architecture that these weights were trained in."
            )
    model.load_state_dict({name: stored[name] for name in wanted})


def _prefix(wanted: Collection[str], stored: Collection[str]) -> str:
    """The one under which the most weights are found. Of MoCo's two encoders, "base" sorts first."""
    first = next(iter(wanted))
    candidates = sorted(name.removesuffix(first) for name in stored if name.endswith(first))
    return max(candidates, key=lambda prefix: sum(prefix + name in stored for name in wanted), default="")
