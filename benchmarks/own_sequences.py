"""Public data written out as a user would have it: a folder or a table for each update, and one to check."""

import csv
import gzip
import os
import random
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet

RESNET, MINILM = "timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"

Groups = dict[str, list[Any]]
"""Each class's images, as bytes, or texts."""


class Sequence(NamedTuple):
    model: str
    kind: str
    updates: list[Path]
    checks: Path


def write_sequence(name: str, seed: int, split: str, folder: Path) -> Sequence:
    """The seed picks the samples, and CIFAR's classes. Validation samples are training samples left over."""
    read, model, kind, learned, checked = {
        "cifar100": (_cifar100, RESNET, "image", 15, 20),
        "pacs": (_pacs, RESNET, "image", 20, 20),
        "text": (_texts, MINILM, "text", 50, 100),
    }[name]
    chance, write = random.Random(seed), write_images if kind == "image" else _write_table
    updates, checks = [], defaultdict(list)
    for number, (train, test) in enumerate(read(Path(os.environ["LAYERKEEP_DATA"]), chance)):
        drawn = {label: chance.sample(own, learned + checked) for label, own in train.items()}
        updates.append(write({label: own[:learned] for label, own in drawn.items()}, folder / str(number)))
        for label, own in drawn.items():
            checks[label] += test[label][:checked] if split == "test" else own[learned:]
    return Sequence(model, kind, updates, write(checks, folder / "checks"))


def write_images(groups: Groups, folder: Path) -> Path:
    for label, images in groups.items():
        (folder / label).mkdir(parents=True)
        for number, image in enumerate(images):
            (folder / label / f"{number}.{'png' if image[1:4] == b'PNG' else 'jpg'}").write_bytes(image)
    return folder


def read_images(folder: Path, split: str, image: str, label: str, **where: int) -> Groups:
    files, filters = sorted(folder.glob(f"{split}*.parquet")), [(key, "=", at) for key, at in where.items()]
    rows = pyarrow.parquet.read_table(files, filters=filters or None).to_pylist()
    return _grouped(folder, ((row[label], row[image]["bytes"]) for row in rows))


def _write_table(groups: Groups, stem: Path) -> Path:
    path = stem.with_suffix(".csv")
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [(text, label) for label, texts in groups.items() for text in texts]
        csv.writer(file).writerows([("text", "label"), *rows])
    return path


def _grouped(folder: Path, rows: Iterable[tuple[int, Any]]) -> Groups:
    names, groups = (folder / "classes.txt").read_text().splitlines(), defaultdict(list)
    for label, value in rows:
        groups[names[label]].append(value)
    return groups


def _cifar100(root: Path, chance: random.Random) -> list[list[Groups]]:
    splits = [read_images(root / "cifar100", split, "img", "fine_label") for split in ("train", "test")]
    names = chance.sample(sorted(splits[0]), 30)
    return [[{name: split[name] for name in names[at : at + 10]} for split in splits] for at in (0, 10, 20)]


def _pacs(root: Path, _: random.Random) -> list[list[Groups]]:
    return [
        [read_images(root / "pacs", split, "image", "label", domain=domain) for split in ("train", "test")]
        for domain in range(4)
    ]


def _texts(root: Path, _: random.Random) -> list[list[Groups]]:
    def read(folder: Path, split: str) -> Groups:
        with gzip.open(folder / f"{split}.csv.gz", "rt", encoding="utf-8", newline="") as file:
            return _grouped(folder, ((int(row["label"]), row["text"]) for row in csv.DictReader(file)))

    return [
        [read(root / "text5" / name, split) for split in ("train", "test")] for name in ("ag_news", "yelp")
    ]
