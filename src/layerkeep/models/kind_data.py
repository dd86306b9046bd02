"""The data of a kind that says what its inputs are. No labels are read."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from layerkeep.data.datasets.catalog import DATASET_NAMES
from layerkeep.data.examples import Examples
from layerkeep.data.readers import sources
from layerkeep.data.readers.columns import Columns, column_key, names_images
from layerkeep.data.readers.image_files import IMAGE_ENDINGS
from layerkeep.data.readers.listing import images_under
from layerkeep.data.readers.shards import shards_of
from layerkeep.data.readers.sounds import read_sounds
from layerkeep.data.readers.table_files import table_ending
from layerkeep.data.readers.unlabelled import GIVEN_TEXT, read_inputs
from layerkeep.kinds.kind import Kind
from layerkeep.system.errors import LayerkeepError, warn

_TEXT = "text"
_BATCH_SIZE = 8
_REMEDY = "Give a folder of images, or a table."


def holds_images(source: str) -> bool:
    path = sources.local_path(source)
    if source in DATASET_NAMES or path.suffix.lower() in IMAGE_ENDINGS:
        return True
    if table_ending(path) == ".txt":
        return False
    with sources.explained(source):
        if path.is_dir() and any(images_under(path)):
            return True
        columns = Columns(preferred_inputs=("prompt", "messages", "conversations", "instruction", "caption"))
        with closing(shards_of(source, columns, _REMEDY)) as tables:  # type: ignore[type-var]
            return any(names_images(name) for table in tables for name in table.columns)


def read_for(kind: Kind, source: str, input_column: list[str] | None) -> Examples:
    """A text that goes with each input is the only one of its `other_cells`."""
    content = kind.content or "text"
    if content == "audio":
        return read_sounds(source, input_column)
    if content == "image" and kind.text_columns and not holds_images(source):
        warn(f"{source} holds no images, so only what the model does with text counts.")
        return _existing(
            read_inputs(source, "text", input_column, preferred_inputs=kind.text_columns), source
        )
    options: dict[str, Any] = {"keep_others": bool(kind.text_columns), "preferred_inputs": kind.input_columns}
    found = _existing(read_inputs(source, content, input_column, **options), source)
    names = {column_key(name): name for cells in found.other_cells[:1] for name in cells}
    column = next((names[name] for name in kind.text_columns if name in names), None)
    if column is None and kind.text_columns and content == "text":
        raise LayerkeepError(
            f"A {kind.name} takes two texts. Give a table with the columns {kind.input_columns[0]} and "
            f"{kind.text_columns[0]}."
        )
    return replace(found, other_cells=[{_TEXT: cells[column]} for cells in found.other_cells if column])


def _existing(found: Examples, source: str) -> Examples:
    if found.place(0) == GIVEN_TEXT:
        raise LayerkeepError(f"There is no file or folder {source!r}. Give a table, or a text on each line.")
    return found


def encoded_batches(kind: Kind, processor: Any, examples: Examples, longest: int | None) -> DataLoader[int]:
    """Only the examples that are drawn get read."""

    def batch(indices: list[int]) -> Any:
        texts = [examples.other_cells[index][_TEXT] for index in indices] if examples.other_cells else None
        return kind.encoded(processor, [examples.read(index) for index in indices], texts, longest)

    # Images may come out at any size, and a detector's or a language model's depend on their neighbours.
    indices: Any = range(examples.count)
    return DataLoader(indices, 1 if examples.kind == "image" else _BATCH_SIZE, collate_fn=batch)
