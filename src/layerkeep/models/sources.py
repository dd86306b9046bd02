"""A whole model, as a command names it, with the data that it is measured on.

A name is a built-in network, file.py:function, a folder that `layerkeep learn` made, or a timm or
Transformers model on the Hub or in a folder. Each kind has one function here, which `open_model` chooses.
"""

import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import ImageOps
from safetensors import SafetensorError
from safetensors.torch import load_model
from torch import Tensor, nn
from torch.utils.data import DataLoader

from layerkeep.apps.classifier.folder.manifest import MANIFEST, ModelFolder
from layerkeep.apps.classifier.folder.stored import load_classifier
from layerkeep.apps.classifier.network.trained import listed_names
from layerkeep.calling.batches import join
from layerkeep.calling.layout_advice import explained_misfit
from layerkeep.calling.measuring import measuring
from layerkeep.calling.precision import full_precision
from layerkeep.calling.prediction import output_tensor
from layerkeep.data.examples import Examples
from layerkeep.kinds import objective_of, stored_kind
from layerkeep.kinds.classifier import Classifier, class_names
from layerkeep.models import loading
from layerkeep.models.features import final_layer_name
from layerkeep.models.head_labels import labels_for_head, unmatched
from layerkeep.models.networks import medium_cnn, mlp, small_cnn
from layerkeep.models.preprocessing import open_processor, open_tokenizer
from layerkeep.system.errors import LayerkeepError, warn
from layerkeep.system.extras import library
from layerkeep.system.user_text import listing

BUILT_IN = {"small-cnn": small_cnn, "medium-cnn": medium_cnn, "mlp": mlp}
_BUILT_IN_IMAGE_SIZE = (32, 32)
_BATCH_SIZE = 32

Inputs = Callable[[list[int]], Any]


@dataclass(frozen=True)
class ModelWithData:
    model: nn.Module
    count: int
    inputs: Inputs
    """The model's input for the examples at some indices: a tensor, or keyword arguments."""
    labels: Tensor | None

    def batches(self) -> DataLoader[int]:
        indices: Any = range(self.count)
        return DataLoader(indices, _BATCH_SIZE, collate_fn=self._batch)

    def check_fit(self) -> Any:
        """Gives its result on two samples."""
        with (
            explained_misfit(),
            measuring(self.model),
            full_precision(self.model, copy_frozen=False),
            torch.no_grad(),
        ):
            return objective_of(self.model).predict(self._batch([0, self.count - 1])).result

    def _batch(self, indices: list[int]) -> Any:
        inputs = self.inputs(indices)
        if isinstance(inputs, Mapping):
            return {**inputs} if self.labels is None else {**inputs, "labels": self.labels[indices]}
        return (inputs,) if self.labels is None else (inputs, self.labels[indices])


def open_model(
    source: str,
    examples: Examples,
    *,
    weights: Path | None = None,
    untrained: bool = False,
    max_length: int = 128,
    seed: int = 0,
) -> ModelWithData:
    """`seed` fixes whatever is initialised at random. `weights` replace the model's own."""
    if weights and untrained:
        raise LayerkeepError("--weights and --untrained exclude each other. Give one of them.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**63)
        if source in BUILT_IN:
            opened = _built_in(source, examples)
        elif ".py:" in source:
            opened = _from_function(source, examples, untrained)
        elif (Path(source) / MANIFEST).exists():
            opened = _from_model_folder(Path(source), examples, untrained)
        elif Path(source).is_dir() or (source.count("/") == 1 and not source.endswith(".py")):
            with loading.explained_load(source, examples.kind):
                if name := loading.timm_name(source, examples.kind):
                    opened = _from_timm(name, examples, untrained, weights)
                else:
                    opened = _from_transformers(source, examples, untrained, weights, max_length)
        else:
            raise LayerkeepError(
                f"There is no model {source!r}. MODEL is a hub name such as timm/resnet18.a1_in1k, a folder, "
                f"file.py:function, or one of: {', '.join(BUILT_IN)}."
            )
    if weights:
        load_weights(opened.model, weights)
    return opened


def _built_in(name: str, examples: Examples) -> ModelWithData:
    prepare = _plain_inputs(examples, _BUILT_IN_IMAGE_SIZE)
    shape = tuple(prepare(0).shape)
    if len(shape) != 3 and (name != "mlp" or len(shape) > 3):
        raise LayerkeepError(f"{name} takes inputs of shape (channels, height, width), not {shape}.")
    channels, height, width = (1, 1, 1, *shape)[-3:]
    model = BUILT_IN[name]((channels, height, width), [_head_size(examples)])
    inputs = _stacked(lambda index: prepare(index).float().reshape(channels, height, width))
    return ModelWithData(model, examples.count, inputs, examples.required_labels())


def _from_function(source: str, examples: Examples, untrained: bool) -> ModelWithData:
    file, _, name = source.rpartition(":")
    if not Path(file).is_file():
        raise LayerkeepError(f"There is no file {file!r}. Give MODEL as path/to/file.py:function.")
    folder = str(Path(file).resolve().parent)
    sys.path.insert(0, folder)  # as when it runs as a script, it may import its neighbours
    try:
        function = runpy.run_path(file).get(name)
        if not callable(function):
            raise LayerkeepError(f"{file} defines no function {name!r}. Name one that returns the model.")
        made = function()
    finally:
        sys.path.remove(folder)
    model, transform = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise LayerkeepError(
            f"{source} returned a {type(made).__name__}. Return a torch.nn.Module, or (module, transform)."
        )
    if untrained:
        for module in model.modules():
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()
    prepare = (lambda index: transform(examples.read(index))) if transform else _plain_inputs(examples, None)
    return ModelWithData(model, examples.count, _stacked(prepare), examples.labels)


def with_matched_classes(opened: ModelWithData, examples: Examples) -> ModelWithData:
    """For a function's model, whose number of outputs shows only when it runs."""
    outputs = output_tensor(opened.check_fit())
    if outputs.ndim != 2:
        return opened
    return replace(opened, labels=labels_for_head(examples, outputs.shape[1], (), is_published=False))


def _plain_inputs(examples: Examples, size: tuple[int, int] | None) -> Callable[[int], Tensor]:
    """For a model that brings no preprocessing. Without `size`, images get that of the first."""
    if examples.kind == "text":
        raise LayerkeepError(
            "The data is text, and this model has no tokenizer. Give a Transformers model, or a function "
            "that returns (module, transform)."
        )
    if examples.kind == "array" or examples.standardized:
        return examples.standardized or examples.read
    fitted = size or examples.read(0).size
    return lambda index: (
        torch.from_numpy(np.array(ImageOps.fit(examples.read(index), fitted))).permute(2, 0, 1) / 255
    )


def load_weights(model: nn.Module, file: Path) -> None:
    try:
        load_model(model, file)
    except (OSError, SafetensorError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:300]
        raise LayerkeepError(
            f"Could not load {file} into the model ({reason}). Give its state dict as a safetensors file."
        ) from error


def _from_model_folder(folder: Path, examples: Examples, untrained: bool) -> ModelWithData:
    if untrained:
        raise LayerkeepError(
            f"{folder} holds only trained versions. For an untrained one, name the model it started from."
        )
    model = load_classifier(ModelFolder(folder).network())
    model.require_kind(examples.kind)
    names, numbers = examples.named_labels(), {name: number for number, name in enumerate(model.classes)}
    if unknown := sorted(set(names) - set(numbers)):
        raise LayerkeepError(
            f"{folder} does not know the data's classes {listing(unknown)}; its own are "
            f"{listing(model.classes)}. Give samples of those, under the same names."
        )
    inputs = classifier_inputs(model, examples)
    return ModelWithData(model, examples.count, inputs, torch.tensor([numbers[name] for name in names]))


def classifier_inputs(model: Any, examples: Examples) -> Inputs:
    examples = model.as_input(examples)
    return _stacked(lambda index: model.encoder([examples.read(index)])[0])


def _from_timm(name: str, examples: Examples, untrained: bool, weights: Path | None) -> ModelWithData:
    model = loading.load_timm(name, pretrained=not (untrained or weights))
    # The configuration's names are those of its own weights, and may not be those of other ones.
    names = () if weights else listed_names(model.pretrained_cfg.get("label_names") or ())
    labels: Tensor | None = None
    if outputs := model.num_classes:
        labels = _labels_for(examples, outputs, names, untrained, weights, name.startswith("hf-hub:"))
    if labels is None:
        labels = examples.required_labels()
        model.reset_classifier(_head_size(examples))
        _warn_of_new_head()
    return ModelWithData(model, examples.count, timm_inputs(model, examples), labels)


def timm_inputs(model: Any, examples: Examples) -> Inputs:
    data = library("timm", "vision").data
    transform = data.create_transform(**data.resolve_model_data_config(model))
    return _stacked(examples.read if examples.kind == "array" else lambda at: transform(examples.read(at)))


def _from_transformers(
    source: str, examples: Examples, untrained: bool, weights: Path | None, max_length: int
) -> ModelWithData:
    config, auto = loading.load_config(source), loading.auto_classifier(examples.kind)
    kind = stored_kind(config)
    has_head = kind is not None and (kind.reads_rows or isinstance(kind, Classifier))
    names = class_names(SimpleNamespace(config=config)) or []
    labels: Tensor | None = None
    is_replaced = False
    if kind and kind.reads_rows:
        auto = getattr(library("transformers", "hf"), kind.auto_class(examples.kind) or "")
    else:
        labels = _labels_for(examples, config.num_labels, names, untrained, weights) if has_head else None
        if labels is None:
            is_replaced, has_head = has_head, False
            config.num_labels, labels = _head_size(examples), examples.required_labels()
    if not (untrained or weights):
        may_differ = is_replaced or (bool(names) and not has_head)
        model = loading.load_transformers(auto, source, config, ignore_mismatched_sizes=may_differ)
        if is_replaced:  # a head of the same size has been loaded
            model.get_submodule(final_layer_name(model)).reset_parameters()
        if not has_head:
            _warn_of_new_head()
    else:
        model = auto.from_config(config, trust_remote_code=False)

    opener = {"image": open_processor, "text": open_tokenizer}.get(examples.kind)
    inputs = transformers_inputs(opener(source) if opener else None, examples, max_length)
    return ModelWithData(model, examples.count, inputs, labels)


def transformers_inputs(processor: Any, examples: Examples, max_length: int | None) -> Inputs:
    if examples.kind == "array":
        return _stacked(examples.read)
    if examples.kind == "image":
        # One at a time, so that only one photo is held at its full size.
        return lambda indices: join([processor([examples.read(at)], return_tensors="pt") for at in indices])
    processor.pad_token = processor.pad_token or processor.eos_token
    processor.padding_side = "right"
    longest = max_length and min(max_length, processor.model_max_length)
    options = {"padding": True, "truncation": bool(longest), "max_length": longest, "return_tensors": "pt"}
    return lambda indices: processor([examples.read(index) for index in indices], **options)


def _stacked(prepare: Callable[[int], Tensor]) -> Callable[[list[int]], Tensor]:
    return lambda indices: torch.stack([prepare(index) for index in indices])


def _head_size(examples: Examples) -> int:
    return examples.classes or examples.required_labels()[0].numel()


def _labels_for(
    examples: Examples,
    outputs: int,
    names: Sequence[str],
    untrained: bool,
    weights: Path | None,
    is_published: bool = False,
) -> Tensor | None:
    """None where the model needs a new head. An untrained one suits any labels."""
    found = (
        examples.required_labels() if untrained else labels_for_head(examples, outputs, names, is_published)
    )
    if found is None and weights:  # they bring their own head
        raise unmatched(examples, outputs)
    return found


def _warn_of_new_head() -> None:
    warn(
        "The checkpoint has no classifier for the data's classes, so it gets a random one. The profile is "
        "that of the start of fine-tuning; to choose a schedule, profile the model after its first task."
    )
