"""A user's data as the batches that a checkpoint takes."""

import copy
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from layerkeep.calling.prediction import output_tensor
from layerkeep.data.examples import Examples
from layerkeep.data.readers import folders
from layerkeep.data.readers.language_rows import LanguageRow, read_language_rows
from layerkeep.data.readers.listing import images_under
from layerkeep.data.readers.sources import local_path, read_examples
from layerkeep.data.readers.unlabelled import read_inputs
from layerkeep.kinds.kind import Kind
from layerkeep.models import sources
from layerkeep.models.checkpoints import Checkpoint
from layerkeep.models.language_batches import language_batches
from layerkeep.system.errors import LayerkeepWarning
from layerkeep.system.user_text import listing

Data: TypeAlias = Examples | list[LanguageRow]


def read_data(
    source: str,
    kind: Kind,
    data_dir: Path | None,
    input_column: str | None,
    label_column: str | None = None,
) -> Data:
    """Labels are optional, so loose images and lines of text will do too."""
    if kind.reads_rows:
        return read_language_rows(source, input_column)
    path = local_path(source)
    if path.is_file() and path.suffix.lower() == ".txt" and not label_column:
        return read_inputs(source, "text", input_column)
    is_flat = path.is_dir() and not folders.image_subfolders(path) and not folders.tables_in(path)
    if is_flat and any(images_under(path)):
        return read_inputs(source, "image")
    return read_examples(source, data_dir, input_column, label_column)


def batches_for(
    checkpoint: Checkpoint, data: Data, max_length: int, labels: Tensor | None = None
) -> Iterable[Any]:
    if isinstance(data, Examples):
        return replace(_with_data(checkpoint, data, max_length), labels=labels).batches()
    return language_batches(data, checkpoint.processor, _longest(checkpoint, max_length))


def labels_for(
    base: Checkpoint, examples: Examples, classes: Sequence[str] | None, max_length: int
) -> Tensor | None:
    """The labels as the base numbers its outputs, or None where that cannot be known."""
    if examples.classes is None or examples.label_problem:
        return examples.labels if examples.classes is None else None
    names = examples.named_labels()
    outputs = output_tensor(_with_data(base, examples, max_length).check_fit()).shape[-1]
    numbers = {str(number): number for number in range(outputs)}
    if classes and set(names) <= set(classes):
        numbers = {name: number for number, name in enumerate(classes)}
    elif not classes and examples.classes == outputs and not set(names) <= numbers.keys():
        return examples.labels  # in the order of the data's classes, as training on such data numbers them
    if unknown := sorted(set(names) - numbers.keys()):
        warnings.warn(
            f"The data's classes {listing(unknown)} are not among the base's, so there is no accuracy. "
            "Name the classes as the model does, or by the numbers of its outputs.",
            LayerkeepWarning,
            stacklevel=2,
        )
        return None
    return torch.tensor([numbers[name] for name in names])


def _with_data(checkpoint: Checkpoint, examples: Examples, max_length: int) -> sources.ModelWithData:
    return sources.ModelWithData(
        checkpoint.model, examples.count, _inputs(checkpoint, examples, max_length), None
    )


def _longest(checkpoint: Checkpoint, max_length: int) -> int:
    positions = getattr(checkpoint.model.config.get_text_config(), "max_position_embeddings", None) or 0
    return min(max_length, positions) if positions > 0 else max_length


def _inputs(checkpoint: Checkpoint, examples: Examples, max_length: int) -> sources.Inputs:
    if checkpoint.library == "transformers":
        # A copy, since this sets its padding and the original is saved.
        return sources.transformers_inputs(
            copy.deepcopy(checkpoint.processor), examples, _longest(checkpoint, max_length)
        )
    if checkpoint.library == "timm":
        return sources.timm_inputs(checkpoint.model, examples)
    if checkpoint.library == "layerkeep":
        return sources.classifier_inputs(checkpoint.model, examples)
    return sources.open_model(checkpoint.source, examples).inputs
