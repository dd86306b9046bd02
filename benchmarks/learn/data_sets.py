"""Public data as a team would have it: a folder or a table for each update, and one to check on."""

import csv
import gzip
import os
import random
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet

RESNET, MINILM = "timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"
MODELS = {"banking77": MINILM, "grocery": RESNET, "pacs": RESNET, "cifar100": RESNET}
CIFAR_A_CLASS = {"train": 20, "test": 10}


class Row(NamedTuple):
    value: str | bytes
    label: str
    domain: int = 0


def read(name: str, split: str) -> list[Row]:
    folder = Path(os.environ["LAYERKEEP_DATA"]) / name
    if name == "banking77":
        with gzip.open(folder / f"{split}.csv.gz", "rt", encoding="utf-8", newline="") as file:
            return [Row(row["text"], row["label"]) for row in csv.DictReader(file)]
    image, label = ("img", "fine_label") if name == "cifar100" else ("image", "label")
    names, seen, rows = (folder / "classes.txt").read_text().splitlines(), Counter[int](), []
    for row in pyarrow.parquet.read_table(min(folder.glob(f"{split}*.parquet"))).to_pylist():
        seen[row[label]] += 1
        if name != "cifar100" or seen[row[label]] <= CIFAR_A_CLASS[split]:
            rows.append(Row(row[image]["bytes"], names[row[label]], row.get("domain", 0)))
    return rows


def shuffled_classes(rows: list[Row]) -> list[str]:
    names = sorted({row.label for row in rows})
    return random.Random(0).sample(names, len(names))


def in_updates(rows: list[Row], count: int) -> list[list[Row]]:
    """New classes in each update. With too few classes for that, they arrive one domain after another."""
    classes = shuffled_classes(rows)
    by_domain = len(classes) <= count
    domains = sorted({row.domain for row in rows}) if by_domain else [0]
    cells = [(domain, name) for domain in domains for name in classes]
    update = {cell: place * count // len(cells) for place, cell in enumerate(cells)}
    return [[row for row in rows if update[row.domain * by_domain, row.label] == at] for at in range(count)]


def write(rows: list[Row], path: Path) -> Path:
    if isinstance(rows[0].value, str):
        with path.with_suffix(".csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *(row[:2] for row in rows)])
        return path.with_suffix(".csv")
    for number, (image, label, _) in enumerate(rows):
        (path / label).mkdir(parents=True, exist_ok=True)
        (path / label / f"{number}.{'png' if image[1:4] == b'PNG' else 'jpg'}").write_bytes(image)
    return path
