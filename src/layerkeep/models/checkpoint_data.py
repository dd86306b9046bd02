"""A user's data as the batches that a checkpoint takes."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from layerkeep.calling.prediction import output_tensor
from layerkeep.data.datasets.catalog import DATASET_NAMES
from layerkeep.data.examples import Examples
from layerkeep.data.readers import folders
from layerkeep.data.readers.columns import Columns
from layerkeep.data.readers.language_rows import LanguageRow, read_language_rows
from layerkeep.data.readers.listing import images_under
from layerkeep.data.readers.sources import local_path, read_examples, read_training_split
from layerkeep.data.readers.unlabelled import read_inputs
from layerkeep.kinds.kind import Kind
from layerkeep.models import kind_data, sources
from layerkeep.models.checkpoints import Checkpoint
from layerkeep.models.language_batches import in_trained_form, language_batches
from layerkeep.system.errors import LayerkeepError, warn
from layerkeep.system.user_text import listing
from layerkeep.writing.vocabulary import Vocabulary

Data: TypeAlias = Examples | list[LanguageRow]


class _InputsAlone(Columns):
    """Whatever is wrong with a table's labels, they are not read."""

    def choose(self, names: Sequence[str], source: str) -> tuple[list[int], None]:
        try:
            return super().choose(names, source)[0], None
        except LayerkeepError:  # with a kind, two columns of labels are no obstacle
            return Columns(self.input, kind="text").choose(names, source)[0], None


def read_data(
    names: Sequence[str],
    kind: Kind,
    data_dir: Path | None,
    input_column: list[str] | None,
    label_column: str | None = None,
    wants_labels: bool = False,
) -> list[Data]:
    """Labels are optional, so loose images and lines of text will do too."""
    has_labels = kind.reads_labels and not (kind.reads_rows or kind.content)
    if label_column and not has_labels:
        raise LayerkeepError(f"A {kind.name}'s data has no labels. Leave out --label-column.")
    if kind.reads_rows and input_column and input_column[1:]:
        raise LayerkeepError(f"A {kind.name}'s texts are not joined. Give one --input-column, or none.")
    if kind.reads_rows or kind.content:
        return [
            read_language_rows(source, *input_column or ())
            if kind.reads_rows and not (kind.content and kind_data.holds_images(source))
            else kind_data.read_for(kind, source, input_column)
            for source in names
        ]
    wants_labels &= has_labels
    found = [_examples(source, data_dir, input_column, label_column, wants_labels) for source in names]
    for source, examples in zip(names, found, strict=True):
        if examples.kind != found[0].kind:
            raise LayerkeepError(
                f"{names[0]} holds {found[0].kind} data, and {source} {examples.kind} data. Give one kind."
            )
    return list(found)


def _examples(
    source: str,
    data_dir: Path | None,
    input_column: list[str] | None,
    label_column: str | None,
    wants_labels: bool,
) -> Examples:
    path = local_path(source)
    if path.is_file() and path.suffix.lower() == ".txt" and not label_column:
        return read_inputs(source, "text", input_column)
    is_flat = path.is_dir() and not folders.image_subfolders(path) and not folders.tables_in(path)
    if is_flat and any(images_under(path)):
        return read_inputs(source, "image")
    if wants_labels or source in DATASET_NAMES:
        return read_examples(source, data_dir, input_column, label_column)
    return read_training_split(source, _InputsAlone(input_column))


def batches_for(
    checkpoint: Checkpoint, data: Data, max_length: int | None, labels: Tensor | None = None
) -> Iterable[Any]:
    kind, processor = checkpoint.kind, checkpoint.processor
    if isinstance(data, Examples) and not kind.content:
        return replace(_with_data(checkpoint, data, max_length), labels=labels).batches()
    if isinstance(data, Examples):
        has_text = checkpoint.library == "transformers" and (data.kind == "text" or kind.text_columns)
        return kind_data.encoded_batches(
            kind, processor, data, _longest(checkpoint, max_length) if has_text else None
        )
    longest = _longest(checkpoint, max_length)
    tokenizer = Vocabulary(processor, checkpoint.model, None).tokenizer
    rows = in_trained_form(data, checkpoint.model, tokenizer, longest)
    return language_batches(rows, tokenizer, longest, _cut_warning(longest, max_length))


def labels_for(
    base: Checkpoint, examples: Examples, classes: Sequence[str] | None, max_length: int | None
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
        warn(
            f"The data's classes {listing(unknown)} are not among the base's, so there is no accuracy. "
            "Name the classes as the model does, or by the numbers of its outputs."
        )
        return None
    return torch.tensor([numbers[name] for name in names])


def _with_data(checkpoint: Checkpoint, examples: Examples, max_length: int | None) -> sources.ModelWithData:
    inputs = _inputs(checkpoint, examples, max_length)
    return sources.ModelWithData(checkpoint.model, examples.count, inputs, None)


def _longest(checkpoint: Checkpoint, max_length: int | None) -> int | None:
    """The most tokens that the model takes, or that the user allows. None if neither has a limit."""
    positions = getattr(checkpoint.model.config.get_text_config(), "max_position_embeddings", None)
    # An encoder may reserve positions, which its tokenizer knows. A language model's often states too few.
    is_trusted = not checkpoint.kind.reads_rows
    tokenizer = getattr(checkpoint.processor, "tokenizer", checkpoint.processor)
    stated = getattr(tokenizer, "model_max_length", None) if is_trusted else None
    return min(
        (limit for limit in (positions, stated, max_length) if limit and 0 < limit < 1e9), default=None
    )


def _cut_warning(longest: int | None, max_length: int | None) -> Callable[[], None]:
    """It is given once, however often it is called."""
    cause = "--max-length says" if longest == max_length else "the model takes no more"
    return cache(lambda: warn(f"Some texts are cut to their first {longest} tokens, as {cause}."))


def _inputs(checkpoint: Checkpoint, examples: Examples, max_length: int | None) -> sources.Inputs:
    if checkpoint.library == "transformers":
        processor = copy.deepcopy(checkpoint.processor)  # its padding gets set, and the original is saved
        longest = _longest(checkpoint, max_length) if examples.kind == "text" else None
        inputs = sources.transformers_inputs(processor, examples, longest)
        on_cut = _cut_warning(longest, max_length)

        def noting_cuts(indices: list[int]) -> Any:
            rows = processor([examples.read(index) for index in indices], verbose=False)["input_ids"]
            if max(map(len, rows)) > longest:  # type: ignore[operator]
                on_cut()
            return inputs(indices)

        return noting_cuts if longest else inputs
    if checkpoint.library == "timm":
        return sources.timm_inputs(checkpoint.model, examples)
    if checkpoint.library == "layerkeep":
        return sources.classifier_inputs(checkpoint.model, examples)
    return sources.open_model(checkpoint.source, examples).inputs
