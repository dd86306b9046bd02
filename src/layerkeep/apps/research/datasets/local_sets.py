"""The data sets that are never downloaded, as their terms or hosts leave that to the user."""

import contextlib
import csv
import gzip
import itertools
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from pyarrow import ArrowException

from layerkeep.data.datasets.dataset import Dataset
from layerkeep.data.datasets.pixel_sets import parquet_rows
from layerkeep.data.examples import Examples
from layerkeep.data.readers.folders import images_by_subfolder
from layerkeep.system.errors import LayerkeepError

PACS_DOMAINS = ("art_painting", "cartoon", "photo", "sketch")
TEXT5_CLASSES = {"ag_news": 4, "yelp": 5, "amazon": 5, "yahoo": 10, "dbpedia": 14}
_LAYOUTS = {
    "pacs": f"the folders {', '.join(PACS_DOMAINS)}, each with a subfolder of images for each class; "
    "or train*.parquet and test*.parquet with the columns image, label and domain",
    "imagenet-r": "a subfolder of images for each class, or the folders train and test laid out so",
    "text5": f"the folders {', '.join(TEXT5_CLASSES)}, each with train.csv and test.csv in UTF-8, gzipped or "
    "not: either under the header text,label with labels from 0, or with no header and a label from 1 "
    "before the text",
}
LOCAL_NAMES = tuple(_LAYOUTS)
_SPLITS = ("train", "test")

_Row = tuple[Any, int, int]
"""An input, its label and its domain."""


def load_local(name: str, data_dir: str | os.PathLike[str] | None = None) -> Dataset:
    """From the subfolder `name` of `data_dir` or `$LAYERKEEP_DATA`, or that folder if it is so named."""
    layout = _LAYOUTS[name]
    remedy = f"Put it into DIR/{name}, and give DIR with --data-dir or $LAYERKEEP_DATA. It needs {layout}."
    given = data_dir or os.environ.get("LAYERKEEP_DATA")
    if not given:
        raise LayerkeepError(f"layerkeep does not download {name}. {remedy}")
    root = Path(given).expanduser()
    # Any folder of folders would pass for ImageNet-R, so the root counts only under the set's name.
    folder = root if root.resolve().name.lower() == name and not (root / name).is_dir() else root / name
    try:
        dataset = {"pacs": _pacs, "imagenet-r": _imagenet_r, "text5": _text5}[name](folder)
    except (OSError, EOFError, ValueError, zlib.error, ArrowException) as error:
        raise LayerkeepError(
            f"Could not read {name} in {folder} ({error}). Mend or replace the files; it needs {layout}."
        ) from error
    if dataset is None:
        raise LayerkeepError(f"Found no complete copy of {name} in {folder}. {remedy}")
    return dataset


def _pacs(folder: Path) -> Dataset | None:
    tables = [sorted(folder.glob(f"{split}*.parquet")) for split in _SPLITS]
    if all(tables):
        train, test = (_examples([row for path in paths for row in _pacs_rows(path)]) for paths in tables)
    elif all((folder / domain).is_dir() for domain in PACS_DOMAINS):
        domains = enumerate(_class_folders([folder / domain for domain in PACS_DOMAINS]))
        rows = [(path, label, domain) for domain, own in domains for path, label, _ in own]
        train, test = _examples(rows).split()
    else:
        return None
    return _photo_set("pacs", train, test, PACS_DOMAINS)


def _imagenet_r(folder: Path) -> Dataset | None:
    if all((folder / split).is_dir() for split in _SPLITS):
        train, test = map(_examples, _class_folders([folder / split for split in _SPLITS]))
    else:
        train, test = _examples(_class_folders([folder])[0]).split()
    return _photo_set("imagenet-r", train, test) if train.count or test.count else None


def _text5(folder: Path) -> Dataset | None:
    """Five text classification sets of Zhang, Zhao and LeCun (2015), as the domains of one data set."""
    splits = []
    for split in _SPLITS:
        rows, first_label = [], 0
        for domain, (name, classes) in enumerate(TEXT5_CLASSES.items()):
            files = [folder / name / f"{split}{ending}" for ending in (".csv", ".csv.gz")]
            if (path := next(filter(Path.is_file, files), None)) is None:
                return None
            rows += [(text, first_label + label, domain) for text, label in _labelled_texts(path, classes)]
            first_label += classes
        splits.append(_examples(rows, "text"))
    return Dataset("text5", splits[0], splits[1], sum(TEXT5_CLASSES.values()), domains=tuple(TEXT5_CLASSES))


def _examples(rows: list[_Row], kind: Literal["image", "text"] = "image") -> Examples:
    labels, domains = (torch.tensor([row[column] for row in rows], dtype=torch.int64) for column in (1, 2))
    return Examples(kind, [row[0] for row in rows], labels, domains=domains)


def _photo_set(name: str, train: Examples, test: Examples, domains: tuple[str, ...] = ()) -> Dataset:
    labels = train.required_labels().tolist() + test.required_labels().tolist()
    return Dataset(name, train, test, 1 + max(labels, default=-1), domains=domains)


def _class_folders(folders: list[Path]) -> list[list[_Row]]:
    """The images in each of the folders, which must hold the same classes."""
    found = list(map(images_by_subfolder, folders))
    for classes in found[1:]:
        if odd := classes.keys() ^ found[0].keys():
            raise ValueError(f"the class {min(odd)} has images in only some of the folders")
    return [[(path, label, 0) for label, paths in enumerate(own.values()) for path in paths] for own in found]


def _pacs_rows(path: Path) -> Iterator[_Row]:
    for number, (image, label, domain) in enumerate(parquet_rows(path, "image", "label", "domain"), start=1):
        domain = PACS_DOMAINS.index(domain) if domain in PACS_DOMAINS else domain
        content = image.get("bytes") if isinstance(image, dict) else image
        is_label = isinstance(label, int) and label >= 0
        if domain not in range(len(PACS_DOMAINS)) or not isinstance(content, bytes) or not is_label:
            raise ValueError(f"row {number} of {path.name} lacks an image, a label or a known domain")
        yield content, label, domain


def _labelled_texts(path: Path, classes: int) -> Iterator[tuple[str, int]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
        first = file.readline()
        delimiter = next((each for each in ",;\t" if _is_header(first.replace('"', "").split(each))), ",")
        reader = csv.reader(itertools.chain([first], file), delimiter=delimiter)
        header: list[str] | None = None
        try:
            for number, row in enumerate(row for row in reader if any(map(str.strip, row))):
                if number == 0 and _is_header(row):
                    header = [cell.strip().lower() for cell in row]
                else:
                    yield _parsed(row, header, classes)
        except (ValueError, csv.Error) as error:
            raise ValueError(f"line {reader.line_num} of {path.parent.name}/{path.name}: {error}") from error


def _is_header(row: list[str]) -> bool:
    return {"text", "label"} <= {cell.strip().lower() for cell in row}


def _parsed(row: list[str], header: list[str] | None, classes: int) -> tuple[str, int]:
    if header is None:
        text, label, lowest = " ".join(row[1:]), row[0], 1
    elif len(row) == len(header):
        text, label, lowest = row[header.index("text")], row[header.index("label")], 0
    else:
        raise ValueError(f"it has {len(row)} fields under a header of {len(header)}")
    with contextlib.suppress(ValueError):
        return text, [float(lowest + place) for place in range(classes)].index(float(label))
    expected = f"a label from {lowest} to {lowest + classes - 1}"
    raise ValueError(f"{label[:40]!r} is not {expected}{'' if header else ', and there is no header'}")
