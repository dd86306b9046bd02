"""From what the user typed to the reader that it needs. docs/guides/data.md describes the sources."""

import contextlib
import glob
import itertools
import os
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch
from pyarrow import ArrowException

from layerkeep.data.datasets.catalog import DATASET_NAMES, load_dataset
from layerkeep.data.examples import Examples
from layerkeep.data.readers import folders
from layerkeep.data.readers.arrays import read_arrays, row_places
from layerkeep.data.readers.columns import Columns, names_images
from layerkeep.data.readers.hub_sets import is_hub_name
from layerkeep.data.readers.image_files import IMAGE_ENDINGS
from layerkeep.data.readers.labels import class_list, labels_of
from layerkeep.data.readers.listing import warn_of_unlisted
from layerkeep.data.readers.several_labels import with_several_labels
from layerkeep.data.readers.table_files import (
    LOOSE_ENDINGS,
    TABLE_ENDINGS,
    hub_shard,
    open_shard,
    table_ending,
)
from layerkeep.data.readers.tables import TableReader
from layerkeep.data.readers.text_files import lines_of
from layerkeep.data.readers.workbooks import WORKBOOK_ENDINGS
from layerkeep.system.errors import LayerkeepError, explaining, warn

_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
_LISTINGS = ("metadata", "labels")
FILE_ENDINGS = (*TABLE_ENDINGS, *LOOSE_ENDINGS, *IMAGE_ENDINGS, *_SPREADSHEETS, ".npz", ".zip")
_FORMS = (
    "a folder with one subfolder of images for each class, or a CSV, TSV, Excel, JSON, Parquet or .npz file"
)
_DAMAGE = (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error, ArrowException)


def read_examples(
    source: str,
    data_dir: Path | None = None,
    input_column: str | Sequence[str] | None = None,
    label_column: str | None = None,
) -> Examples:
    """Of a source that has several splits, the training one."""
    return read_training_split(source, Columns(input_column, label_column), data_dir)


def read_training_split(source: str, columns: Columns, data_dir: Path | None = None) -> Examples:
    if source in DATASET_NAMES:
        return read_built_in(source, data_dir)
    return not_empty(_read(source, columns, "train"), source)


def read_test_split(source: str, columns: Columns) -> Examples | None:
    """The one beside the training split, if there is one."""
    examples = None if source in DATASET_NAMES else _read(source, columns, "test")
    return examples and not_empty(examples, source)


def not_empty(examples: Examples | None, source: str) -> Examples:
    if examples is None or not examples.count:
        raise LayerkeepError(f"{source} holds no samples. Give data with at least one.")
    return examples


def read_built_in(name: str, data_dir: Path | None) -> Examples:
    if data_dir is None and Path(name).exists():
        message = f"Took {name} for the built-in data set. For the file or folder here, write ./{name}"
        warn(message, stacklevel=3)
    dataset = load_dataset(name, data_dir)
    pixels, mean, std = dataset.train.inputs, torch.tensor(dataset.mean), torch.tensor(dataset.std)
    brightest = int(pixels.max())  # the digits run from 0 to 16
    images = pixels if brightest == 255 else (pixels * (255 / brightest)).byte()
    return Examples(
        "image",
        images.squeeze(-1).numpy(),
        dataset.train.labels,
        places=row_places(name, len(pixels)),
        standardized=lambda index: ((pixels[index] - mean) / std).permute(2, 0, 1),
    )


def _read(source: str, columns: Columns, split: str) -> Examples | None:
    """None if the source has no `split` of its own beside the training one."""
    if not source.strip():
        raise LayerkeepError(f"The name of the data is empty. Give {_FORMS}.")
    path = local_path(source)
    with explained(source):
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
            return _folder(path, columns, split)
        if os.path.exists(path):  # noqa: PTH110
            return _file(path, columns, split)
        if files := matching_files(source):
            return _tables(files, columns) if split == "train" else None
        if is_hub_name(source) and table_ending(path) not in FILE_ENDINGS:
            if (table := hub_shard(source, split)) is None:
                return None
            reader = TableReader(columns)
            reader.add(table)
            return reader.finish()
    raise LayerkeepError(
        f"There is no file or folder {source!r}. Give {_FORMS}, a Hugging Face data set as owner/name, "
        f"or one of: {', '.join(DATASET_NAMES)}."
    )


def local_path(source: str) -> Path:
    return Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def matching_files(pattern: str) -> list[Path]:
    """The tables that a pattern such as part-*.csv stands for."""
    if "*" not in pattern or table_ending(Path(pattern)) not in TABLE_ENDINGS:
        return []
    return sorted(map(Path, glob.glob(str(local_path(pattern)))))  # noqa: PTH207 (it may be absolute)


def explained(file: str | Path) -> contextlib.AbstractContextManager[None]:
    return explaining(_DAMAGE, f"Could not read {file}", "Repair or replace it.")


def _file(path: Path, columns: Columns, split: str) -> Examples | None:
    if path.suffix.lower() == ".npz":
        return read_arrays(path, columns, split)
    if table_ending(path) in TABLE_ENDINGS + LOOSE_ENDINGS:
        return _tables([path], columns) if split == "train" else None
    if path.suffix.lower() in _SPREADSHEETS:
        raise LayerkeepError(f"layerkeep does not read the format of {path}. Save it as .xlsx or CSV.")
    raise LayerkeepError(f"Found no data in {path}. Give {_FORMS}.")


def _tables(files: list[Path], columns: Columns, is_whole_folder: bool = False) -> Examples:
    """With `is_whole_folder`, the user gave their folder, and so means every image in it."""
    reader = TableReader(columns)
    for file in files:
        with explained(file), open_shard(file, columns) as table:
            reader.add(table)
    examples = reader.finish()
    if examples.kind != "image" or examples.labels is None:
        return examples
    # Other tables beside these may list the other images, as the splits of one folder do.
    others = set(folders.tables_in(files[0].parent)) - set(files)
    if is_whole_folder or not _may_list_samples(sorted(others), columns):
        is_listing = files[0].name.lower().startswith(_LISTINGS)
        warn_of_unlisted(files[0], examples.inputs, is_whole_folder or is_listing)
    return examples


def _has_training_tables(root: Path, columns: Columns) -> bool:
    tables = folders.split_tables(root, "train")
    return bool(tables) and not _are_stray(root, tables, columns)


def _folder(root: Path, columns: Columns, split: str) -> Examples | None:
    if _has_training_tables(root, columns):
        tables = folders.split_tables(root, split)
        if tables:
            folders.question_shards(tables)
        return _tables(tables, columns) if tables else None
    training = folders.split_folder(root, "train")
    if training is None:
        return _one_split(root, root, columns) if split == "train" else None
    if split == "train" and folders.image_subfolders(training):  # a table may list images elsewhere
        folders.question_splits(root)
    folder = training if split == "train" else folders.split_folder(root, split)
    return _one_split(folder, root, columns) if folder else None


def _one_split(folder: Path, root: Path, columns: Columns) -> Examples:
    tables = folders.tables_in(folder)
    if tables and not _are_stray(folder, tables, columns):
        if len(folders.image_subfolders(folder)) < 2 or columns.input or columns.label:
            folders.question_shards(folders.shards(tables))
            return _tables(tables, columns, is_whole_folder=True)
        listings = [table for table in tables if table.name.lower().startswith(_LISTINGS)]
        if not listings:
            raise LayerkeepError(
                f"The labels in {folder} could come from its subfolders or from a table. "
                f"Give the table itself, such as {tables[0]}, or move it elsewhere."
            )
        found = _tables(folders.shards(listings), columns, is_whole_folder=True)
        if found.labels is not None:
            return found
    classes = folders.images_by_class(folder)
    if not classes:
        raise LayerkeepError(f"Found no data in {folder}. Give {_FORMS}.")
    images = [file for files in classes.values() for file in files]
    names = [name for name, files in classes.items() for _ in files]
    unlabelled, listed = Examples("image", images), class_list(folder, root)
    several = with_several_labels(unlabelled, names, columns.label_separator, listed, typed=True)
    return several or Examples("image", images, *labels_of(names, unlabelled.place, listed))


def _are_stray(folder: Path, tables: list[Path], columns: Columns) -> bool:
    """Beside folders of images, tables that have no images or labelled inputs are someone's notes."""
    return bool(folders.image_subfolders(folder)) and not _may_list_samples(tables, columns)


def _may_list_samples(tables: list[Path], columns: Columns) -> bool:
    for file in tables:
        if table_ending(file) == ".parquet":
            return True
        # Looking at lines keeps a listing with a bad row from passing for notes.
        with contextlib.suppress(*_DAMAGE), warnings.catch_warnings(action="ignore"):
            is_workbook = table_ending(file) in WORKBOOK_ENDINGS
            for line in () if is_workbook else itertools.islice(lines_of(file), 10):
                if any(ending in line.lower() for ending in IMAGE_ENDINGS):
                    return True
            with open_shard(file, columns) as table:
                if columns.recognised(table.columns) == 2:
                    return True
                if is_workbook and any(map(names_images, table.columns)):
                    return True
    return False
