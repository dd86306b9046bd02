"""From the rows of one or more tables to inputs and labels."""

import itertools
import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from layerkeep.data.examples import Examples
from layerkeep.data.readers.columns import Columns, column_key, names_images
from layerkeep.data.readers.image_files import IMAGE_ENDINGS, Spool, SpooledImage, check_bytes
from layerkeep.data.readers.label_doubts import refuse_ids, refuse_totals
from layerkeep.data.readers.labels import ClassList, Labels, class_list, class_name, labels_of
from layerkeep.data.readers.listing import UNREAD_PHOTOS, refuse_unread_photo
from layerkeep.data.readers.several_labels import with_several_labels
from layerkeep.data.readers.table_files import Shard
from layerkeep.data.readers.text_files import plain_text
from layerkeep.system.errors import LayerkeepError

_NUMBER_OR_DATE = re.compile(r"[-+\d.,:/ ]+([eET][-+\d.:]+Z?)?")


class TableReader:
    """Takes the shards of one table in turn."""

    def __init__(self, columns: Columns) -> None:
        self._columns, self._spool = columns, Spool()
        self._places: list[str] = []
        self._cells: list[str | SpooledImage] = []
        self._labels: list[Any] = []
        self._others: list[dict[str, str]] = []
        self._shards: list[tuple[range, Path | None, ClassList | None]] = []
        self._first, self._names, self._typed = "", [""], True

    def add(self, table: Shard) -> None:
        (first, *joined), label = self._columns.choose(table.columns, table.name)
        chosen = [first] if label is None else [first, label]
        names = [table.columns[place] for place in chosen]
        if not self._shards:
            self._first, self._names = table.name, names
        elif list(map(column_key, names)) != list(map(column_key, self._names)):
            raise LayerkeepError(
                f"{table.name} has the columns {', '.join(names)} where {self._first} has "
                f"{', '.join(self._names)}. Give all shards the same columns."
            )
        start = len(self._cells)
        # Columns that are joined are also kept as they were.
        others = [at for at in range(len(table.columns)) if at not in chosen or joined]
        others = others if self._columns.keeps_others else []
        headings = _distinct([table.columns[at] for at in others])
        for number, row in table.rows(joined + chosen + others):
            self._places.append(f"{table.name}, row {number}")
            cell, *rest = row[len(joined) :]
            if joined:
                cell = _joined([cell, *row[: len(joined)]], self._places[-1])
            self._cells.append(self._kept(cell, self._places[-1]))
            self._labels += rest[: len(chosen) - 1]
            if self._columns.keeps_others:
                # An image is reported by its row, so its path is kept as well.
                path = {names[0]: _as_text(cell)} if self._columns.kind == "image" else {}
                cells = map(_as_text, rest[len(chosen) - 1 :])
                self._others.append(path | dict(zip(headings, cells, strict=True)))
        self._typed &= table.typed
        self._shards.append((range(start, len(self._cells)), table.folder, _listed(table, names[1:])))

    def finish(self) -> Examples:
        for rows, _, _ in self._shards:
            if rows and self._labels:
                refuse_totals(self._cells[rows[-1]], self._labels[rows[-1]], self._places[rows[-1]])
        kind, inputs = self._inputs()
        examples = Examples(kind, inputs, places=self._places, other_cells=self._others)
        separator, listed = self._columns.label_separator, self._shards[0][2]
        if several := with_several_labels(examples, self._labels, separator, listed, self._typed):
            return several
        examples = replace(examples, **self._numbered()._asdict())
        is_confirmed = self._columns.label or self._columns.usual_label or listed
        if examples.classes and not examples.label_problem and not is_confirmed:
            refuse_ids(self._names[1], self._labels)
        return examples

    def _kept(self, cell: Any, place: str) -> str | SpooledImage:
        if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:
            cell = cell["bytes"] if isinstance(cell.get("bytes"), bytes) else cell.get("path")
        if isinstance(cell, bytes):
            check_bytes(len(cell), place)
            return self._spool.append(cell)
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            cell = ""
        if not isinstance(cell, str | int | float):
            raise self._wrong_column(f"a {type(cell).__name__} at {place}")
        text = plain_text(str(cell), place)
        # Normalising its accents could make a path miss its file.
        return str(cell).strip() if text.lower().endswith(IMAGE_ENDINGS) else text

    def _inputs(self) -> tuple[Literal["image", "text"], list[Any]]:
        cells = self._cells
        texts = [cell for cell in cells if isinstance(cell, str)]
        # One ticket that ends in "see photo.jpg" makes no column of images.
        paths = sum(text.lower().endswith(IMAGE_ENDINGS + UNREAD_PHOTOS) for text in texts)
        if len(texts) < len(cells) or 2 * paths > len(cells) or names_images(self._names[0]):
            if len(self._columns.inputs) > 1:
                raise LayerkeepError("Images cannot be joined with other columns. Give one --input-column.")
            for indices, folder, _ in self._shards:
                for index in indices:
                    if isinstance(cell := cells[index], str):
                        cells[index] = _image_path(cell, folder or Path(), self._places[index])
            return "image", cells
        if texts and self._columns.kind != "text" and all(map(_NUMBER_OR_DATE.fullmatch, texts)):
            raise self._wrong_column(f"only numbers or dates in {self._first}")
        return "text", texts

    def _numbered(self) -> Labels:
        if not self._labels:
            return Labels()
        place, lists = self._places.__getitem__, [listed for _, _, listed in self._shards]
        if all(listed == lists[0] for listed in lists):
            return labels_of(self._labels, place, lists[0], self._typed)
        # Shards that number their classes differently agree only by name.
        names: list[str] = []
        for indices, _, listed in self._shards:
            own = slice(indices.start, indices.stop)
            labels = labels_of(self._labels[own], self._places[own].__getitem__, listed, self._typed)
            names += Examples("text", self._cells[own], *labels).named_labels()
        return labels_of(names, place, None)

    def _wrong_column(self, content: str) -> LayerkeepError:
        return LayerkeepError(
            f"The column {self._names[0]!r} holds {content}, not images or text. "
            "Name another with --input-column, or give numbers as an .npz file."
        )


def _joined(cells: list[Any], place: str) -> str:
    if any(isinstance(cell, bytes | list | dict) for cell in cells):
        raise LayerkeepError(f"Only texts can be joined, and {place} holds more. Give one --input-column.")
    return "\n".join(filter(None, (_as_text(cell).strip() for cell in cells)))


def _distinct(names: list[str]) -> list[str]:
    """A repeated name gets the first number that makes it no other column's."""
    taken, distinct, numbers = set(names), dict[str, None](), {name: itertools.count(2) for name in names}
    for name in names:
        numbered = (f"{name} ({number})" for number in numbers[name])
        distinct[next(each for each in numbered if each not in taken) if name in distinct else name] = None
    return list(distinct)


def _as_text(cell: Any) -> str:
    """Embedded files are left out, and lists and records are written as JSON."""
    if isinstance(cell, dict) and "bytes" in cell:
        cell = cell.get("path")
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=_as_text)
    is_missing = cell is None or (isinstance(cell, float) and math.isnan(cell))
    return "" if is_missing or isinstance(cell, bytes) else str(cell)


def _listed(table: Shard, label_column: list[str]) -> ClassList | None:
    if not label_column:
        return None
    if names := table.class_names.get(label_column[0]):
        return ClassList([class_name(str(name)) for name in names])
    return class_list(table.folder) if table.folder else None


def _image_path(written: str, folder: Path, place: str) -> str:
    if re.match(r"https?://", written, re.IGNORECASE):
        raise LayerkeepError(
            f"{place} gives a web address, and layerkeep fetches no images. Download it, and give its path."
        )
    path = folder / written
    refuse_unread_photo(path)
    return str(folder / written.replace("\\", "/") if "\\" in written and not path.exists() else path)
