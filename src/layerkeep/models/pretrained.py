"""timm and Transformers models from the Hugging Face Hub or a local folder, with their own preprocessing."""

import importlib
import json
from pathlib import Path
from typing import Any

from layerkeep.data.examples import Examples
from layerkeep.errors import LayerkeepError
from layerkeep.models.subject import Subject, head_size, labels_for, require_labels, stacked, warn_of_new_head


def open_pretrained(name: str, examples: Examples, trained: bool, max_length: int) -> Subject:
    """No code from the checkpoint is run."""
    try:
        config = _config(name)
        if "pretrained_cfg" in config and "model_type" not in config:
            return _from_timm(name, examples, trained)
        return _from_transformers(name, examples, trained, max_length)
    except LayerkeepError:
        raise
    except Exception as error:  # the hub, its HTTP client and both libraries each have their own kinds
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise LayerkeepError(
            f"Could not load the model {name!r} for {examples.kind} data ({reason}). Check the name, the "
            "network and that the model takes such data, or give a local folder."
        ) from error


def _library(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LayerkeepError(
            f"This model needs {module}. Install layerkeep with its [{extra}] extra."
        ) from error


def _config(name: str) -> dict[str, Any]:
    if Path(name).is_dir():
        file = Path(name) / "config.json"
    else:
        hub = _library("huggingface_hub", "vision" if name.startswith("timm/") else "hf")
        file = Path(hub.hf_hub_download(name, "config.json"))
    return dict(json.loads(file.read_text(encoding="utf-8")))


def _from_timm(name: str, examples: Examples, trained: bool) -> Subject:
    timm = _library("timm", "vision")
    if examples.kind == "text":
        raise LayerkeepError(f"{name} takes images, and the data is text. Give images, or a text model.")
    model = timm.create_model(
        f"{'local-dir' if Path(name).is_dir() else 'hf-hub'}:{name}", pretrained=trained
    )
    if not model.num_classes:
        model.reset_classifier(head_size(examples))
        warn_of_new_head()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    prepare = examples.read if examples.kind == "array" else lambda index: transform(examples.read(index))
    return Subject(model, examples.count, stacked(prepare), labels_for(examples, model.num_classes))


def _from_transformers(name: str, examples: Examples, trained: bool, max_length: int) -> Subject:
    transformers = _library("transformers", "hf")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture = (config.architectures or [""])[0]
    is_generative = architecture.endswith(("ForCausalLM", "LMHeadModel"))
    if is_generative:
        auto, labels = transformers.AutoModelForCausalLM, None
    else:
        task = "SequenceClassification" if examples.kind == "text" else "ImageClassification"
        auto = getattr(transformers, f"AutoModelFor{task}")
        if architecture.endswith(task):
            labels = labels_for(
                examples, config.num_labels, [name for _, name in sorted(config.id2label.items())]
            )
        else:
            config.num_labels, labels = head_size(examples), require_labels(examples)
    if trained:
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # its report of the new head is said in one sentence below
        try:
            model = auto.from_pretrained(name, config=config, use_safetensors=True, trust_remote_code=False)
        finally:
            transformers.logging.set_verbosity(verbosity)
        if not is_generative and not architecture.endswith("Classification"):
            warn_of_new_head()
    else:
        model = auto.from_config(config, trust_remote_code=False)

    if examples.kind == "array":
        return Subject(model, examples.count, stacked(examples.read), labels)
    if examples.kind == "image":
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        options: dict[str, Any] = {}
    else:
        processor = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        processor.pad_token = processor.pad_token or processor.eos_token
        processor.padding_side = "right"
        options = {
            "padding": True,
            "truncation": True,
            "max_length": min(max_length, processor.model_max_length),
        }

    def inputs(indices: list[int]) -> Any:
        return processor([examples.read(index) for index in indices], return_tensors="pt", **options)

    return Subject(model, examples.count, inputs, labels)
