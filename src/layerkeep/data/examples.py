"""The DATA of `layerkeep profile`: a data set's name, an image folder, a table or an .npz file.

Inputs are decoded only when asked for, as a profile draws few of them.
"""

import os
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch
from PIL import Image
from torch import Tensor

from layerkeep.data.catalog import DATASET_NAMES, load_dataset
from layerkeep.data.image_files import IMAGE_ENDINGS, images_by_subfolder, open_image
from layerkeep.errors import LayerkeepError, unknown_choice

_TABLE_ENDINGS = (".parquet", ".csv", ".csv.gz")
_INPUT_NAMES = ("image", "img", "text", "sentence", "inputs", "x", "X", "path")
_LABEL_NAMES = ("label", "labels", "fine_label", "target", "targets", "y")


@dataclass(frozen=True)
class Examples:
    kind: Literal["image", "text", "array"]
    count: int
    read: Callable[[int], Any]
    """The input at an index: a PIL image, a string or a tensor."""
    labels: Tensor | None
    class_names: Sequence[str] | None = None
    standardized: Callable[[int], Tensor] | None = None
    """A built-in data set's image as the built-in networks are trained on it."""
    place: Callable[[int], str] = lambda index: f"sample {index + 1}"
    """Where a user would look the sample up."""

    def named_labels(self) -> list[str]:
        """Each sample's class name."""
        if self.labels is None or self.classes is None:
            raise LayerkeepError("The data has no class labels. Name their column with --label-column.")
        names = self.class_names
        return [names[label].strip() if names else str(label) for label in self.labels.tolist()]

    def check(self) -> None:
        """Decode every input once."""
        for index in range(self.count):
            self.read(index)

    @property
    def classes(self) -> int | None:
        """None without labels, and for regression."""
        if self.labels is None or self.labels.is_floating_point():
            return None
        return len(self.class_names) if self.class_names else int(self.labels.max()) + 1


def read_examples(
    source: str,
    data_dir: Path | None = None,
    input_column: str | None = None,
    label_column: str | None = None,
) -> Examples:
    if source in DATASET_NAMES:
        return _built_in(source, data_dir)
    path = Path(source).expanduser()
    if not path.exists():
        raise LayerkeepError(
            f"There is no file or folder {source!r}. DATA is an image folder, a Parquet, CSV or .npz file, "
            f"or one of: {', '.join(DATASET_NAMES)}."
        )
    try:
        if path.suffix == ".npz":
            examples = _arrays(path, input_column, label_column)
        elif tables := _tables_at(path):
            examples = _table(tables, input_column, label_column)
        else:
            examples = _image_folder(path)
    except LayerkeepError:
        raise
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, pa.ArrowException) as error:
        raise LayerkeepError(f"Could not read {path} ({error}). Repair or replace it.") from error
    if not examples.count:
        raise LayerkeepError(f"{path} holds no samples. Give data with at least one.")
    return examples


def read_inputs(source: str, kind: Literal["image", "text"], input_column: str | None = None) -> Examples:
    path = Path(source).expanduser()
    if kind == "text" and not os.path.exists(path):  # noqa: PTH110
        return Examples("text", 1, lambda _: source, None, place=lambda _: source)
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    files = [file for file in files if file.suffix.lower() in IMAGE_ENDINGS]
    if kind == "image" and files:
        return Examples(
            "image", len(files), lambda i: open_image(files[i]), None, place=lambda i: str(files[i])
        )
    return read_examples(source, input_column=input_column)


def _built_in(name: str, data_dir: Path | None) -> Examples:
    dataset = load_dataset(name, data_dir)
    pixels, mean, std = dataset.train.pixels, torch.tensor(dataset.mean), torch.tensor(dataset.std)
    stretch = 255 / int(pixels.max())  # the digits run from 0 to 16
    return Examples(
        "image",
        len(pixels),
        lambda index: Image.fromarray((pixels[index] * stretch).byte().squeeze(-1).numpy()).convert("RGB"),
        dataset.train.labels,
        standardized=lambda index: ((pixels[index] - mean) / std).permute(2, 0, 1),
    )


def _image_folder(path: Path) -> Examples:
    root = path / "train" if (path / "train").is_dir() else path
    files = [file for own in images_by_subfolder(root).values() for file in own]
    if not files:
        raise LayerkeepError(
            f"Found no data in {path}. Give a folder with one subfolder of images for each class, "
            "or a Parquet, CSV or .npz file."
        )
    labels, names = _numbered(np.array([file.relative_to(root).parts[0] for file in files]))
    return Examples("image", len(files), lambda index: open_image(files[index]), labels, names)


def _arrays(path: Path, input_key: str | None, label_key: str | None) -> Examples:
    with np.load(path, allow_pickle=False) as arrays:
        inputs = arrays[_input_name(list(arrays), input_key)]
        label_key = _label_name(list(arrays), label_key)
        labels, names = _numbered(arrays[label_key]) if label_key else (None, None)
    if labels is not None and len(labels) != len(inputs):
        raise LayerkeepError(
            f"{path} has {len(inputs)} inputs and {len(labels)} labels. Give one label each."
        )
    if inputs.dtype == np.uint8 and (inputs.ndim == 3 or (inputs.ndim == 4 and inputs.shape[-1] == 3)):
        return Examples(
            "image", len(inputs), lambda i: Image.fromarray(inputs[i]).convert("RGB"), labels, names
        )
    values = torch.from_numpy(inputs)
    values = values.float() if values.is_floating_point() else values
    return Examples("array", len(values), values.__getitem__, labels, names)


def _tables_at(path: Path) -> list[Path]:
    """The file itself; of a folder, the training shards or its only table."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    tables = [file for file in files if file.name.endswith(_TABLE_ENDINGS)]
    training = [file for file in tables if file.name.startswith("train")]
    if len(tables) > 1 and not training:
        raise LayerkeepError(f"{path} holds several tables, none named train*. Give the file that you mean.")
    return training or tables


def _table(files: list[Path], input_column: str | None, label_column: str | None) -> Examples:
    quoted_lines = pyarrow.csv.ParseOptions(newlines_in_values=True)
    table = pa.concat_tables(
        pyarrow.parquet.read_table(file)
        if file.suffix == ".parquet"
        else pyarrow.csv.read_csv(file, parse_options=quoted_lines)
        for file in files
    )
    input_column = _input_name(table.column_names, input_column)
    label_column = _label_name(table.column_names, label_column)
    for name in filter(None, (input_column, label_column)):
        if table[name].null_count:
            raise LayerkeepError(f"The column {name!r} of {files[0]} has empty cells. Remove those rows.")
    labels, names = _numbered(np.array(table[label_column].to_pylist())) if label_column else (None, None)
    cells, folder = table[input_column], files[0].parent

    def read_image(index: int) -> Image.Image:
        cell = cells[index].as_py()
        cell = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
        return open_image(cell if isinstance(cell, bytes) else folder / str(cell), f"row {index}")

    first = cells[0].as_py() if len(cells) else ""
    if isinstance(first, bytes | dict) or (isinstance(first, str) and first.lower().endswith(IMAGE_ENDINGS)):
        examples = Examples("image", len(cells), read_image, labels, names)
    elif isinstance(first, str):
        examples = Examples("text", len(cells), lambda index: cells[index].as_py(), labels, names)
    else:
        raise LayerkeepError(
            f"The column {input_column!r} holds {cells.type}, not images or text. "
            "Name another with --input-column, or give numbers as an .npz file."
        )
    listed = folder / "classes.txt"
    if names is None and examples.classes and listed.is_file():
        names = listed.read_text(encoding="utf-8").splitlines()
        return replace(examples, class_names=names) if len(names) >= examples.classes else examples
    return examples


def _input_name(names: list[str], given: str | None) -> str:
    chosen = given or next((name for name in _INPUT_NAMES if name in names), None)
    if chosen is None:
        raise LayerkeepError(f"Cannot tell which of {names} holds the inputs. Name it with --input-column.")
    if chosen not in names:
        raise unknown_choice("column", chosen, names)
    return chosen


def _label_name(names: list[str], given: str | None) -> str | None:
    if given is not None and given not in names:
        raise unknown_choice("column", given, names)
    return given or next((name for name in _LABEL_NAMES if name in names), None)


def _numbered(labels: np.ndarray[Any, Any]) -> tuple[Tensor, list[str] | None]:
    """Names are numbered in sorted order; numbers stay as they are."""
    if labels.dtype.kind in "US":
        names, numbers = np.unique(labels.astype(str), return_inverse=True)
        return torch.from_numpy(numbers), names.tolist()
    return torch.from_numpy(labels.astype(np.float32 if labels.dtype.kind == "f" else np.int64)), None
