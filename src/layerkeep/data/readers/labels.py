"""From labels as they were written to numbers and class names."""

import contextlib
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerkeep.data.readers.label_doubts import CONFIRM, refuse_doubtful
from layerkeep.data.readers.text_files import lines_of
from layerkeep.system.errors import LayerkeepError

MAX_NAME = 1000
MAX_CLASSES = 10_000
# A larger number is a code, such as an article's, and no position in a classifier.
_MAX_POSITION = 100_000
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+([eE][-+]?[0-9]+)?|[eE][-+][0-9]+)")
_FAILED_FORMULA = re.compile(r"#(N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL)!)")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.000")
_UNDECODED = re.compile("[\ud800-\udfff]")
SEVERAL = "The label at {} has several values. Give each sample one class."
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u2060"))


class Labels(NamedTuple):
    """The fields of `Examples` that the labels give."""

    labels: Tensor | None = None
    class_names: list[str] | None = None
    label_problem: str | None = None
    """Why the labels give no class names. A profile needs none, so this is raised only on demand."""


class ClassList(NamedTuple):
    """The names that whole numbers stand for, and the file that says so."""

    names: list[str]
    file: Path | None = None


def class_name(written: str) -> str:
    return " ".join(unicodedata.normalize("NFC", written).translate(_INVISIBLE).split())


def class_list(*folders: Path) -> ClassList | None:
    for file in (folder / "classes.txt" for folder in folders):
        if file.is_file():
            return ClassList(
                [class_name(line) for line in "".join(lines_of(file)).rstrip().split("\n")], file
            )
    return None


def labels_of(
    cells: Sequence[Any], place: Callable[[int], str], listed: ClassList | None, typed: bool = True
) -> Labels:
    """Names are numbered in sorted order, and numbers stay. Unless `typed`, a string may be a number."""
    found = _as_written(cells, place, listed, typed)
    if found.label_problem or found.labels is None:
        return found
    numbers = found.labels.long().tolist()
    if (classes := len(set(numbers))) > MAX_CLASSES:
        problem = (
            f"The labels from {place(0)} on give {classes:,} classes, and the limit is {MAX_CLASSES:,}. "
            "If they are ids, name another column with --label-column."
        )
        return found._replace(label_problem=problem)
    names = found.class_names
    written = [names[number] if names else str(number) for number in numbers]
    refuse_doubtful(written, place, listed.names if listed else ())
    return found


def _as_written(
    cells: Sequence[Any], place: Callable[[int], str], listed: ClassList | None, typed: bool
) -> Labels:
    if cells and isinstance(cells[0], list):
        # A profile takes rows of numbers as targets. Other lists are refused below.
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            return Labels(torch.tensor(cells), None, SEVERAL.format(place(0)))
    cells = [_cleaned(cell, index, place) for index, cell in enumerate(cells)]
    numbers = [_number(cell) for cell in cells] if listed or not typed else cells
    if any(isinstance(number, str) for number in numbers):
        return _named(cells)._replace(label_problem=_word_among_numbers(numbers, place, listed))
    for index, number in enumerate(numbers):
        if number % 1:
            problem = f"The label {number} at {place(index)} is no class. Use names or whole numbers."
            return Labels(torch.tensor(numbers, dtype=torch.float32), None, problem)
    for index, cell in enumerate(cells):
        if isinstance(cell, str) and _THOUSANDS.fullmatch(cell):
            problem = f"The label {cell} at {place(index)} may be a decimal or thousands. Write no point."
            return Labels(torch.tensor(numbers, dtype=torch.float32), None, problem)
    whole = [int(number) for number in numbers]
    if listed:
        return _through(listed, whole, place)
    if any(isinstance(number, float) for number in numbers):
        # A profile takes these for a regression's targets.
        exact = all(abs(number) <= 2**24 for number in whole)
        inexact = f"The labels from {place(0)} on are large decimals. Write them as whole numbers."
        return Labels(torch.tensor(numbers, dtype=torch.float32), None, None if exact else inexact)
    return _unlisted(whole)


def _cleaned(cell: Any, index: int, place: Callable[[int], str]) -> str | int | float:
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, int) or (isinstance(cell, float) and math.isfinite(cell)):
        return cell
    if isinstance(cell, list | dict):
        raise LayerkeepError(SEVERAL.format(place(index)))
    missing = cell is None or isinstance(cell, float)
    name = "" if missing else class_name(cell.decode() if isinstance(cell, bytes) else str(cell))
    if not name:
        raise LayerkeepError(f"There is no label at {place(index)}. Fill it in, or remove the sample.")
    if _FAILED_FORMULA.fullmatch(name):
        raise LayerkeepError(f"The label at {place(index)} is the spreadsheet error {name}. Correct it.")
    if _UNDECODED.search(name):  # as in a folder's name from an old archive; JSON cannot store it
        raise LayerkeepError(f"The label {name!a} at {place(index)} is not valid Unicode. Write it anew.")
    if len(name) > MAX_NAME:
        raise LayerkeepError(
            f"The label at {place(index)} is longer than {MAX_NAME:,} characters. "
            "Shorten it, or name another column with --label-column."
        )
    return name


def _number(cell: str | int | float) -> str | int | float:
    if isinstance(cell, str) and _WHOLE.fullmatch(cell):
        return int(cell)
    return float(cell) if isinstance(cell, str) and _DECIMAL.fullmatch(cell) else cell


def _word_among_numbers(
    cells: list[str | int | float], place: Callable[[int], str], listed: ClassList | None
) -> str | None:
    """It may be a slip, or a row of totals. Beside a class list it would cost the numbers their names."""
    words = {cell for cell in cells if isinstance(cell, str) and not (cell.isascii() and cell.isdigit())}
    numbers = {cell for cell in cells if not isinstance(cell, str)}
    if not (words and numbers):
        return None
    index = next(index for index, cell in enumerate(cells) if cell in words)
    found = f"The label {cells[index]!r} at {place(index)} stands among numbers"
    if listed and not set(map(str, numbers)) <= set(listed.names):
        return f"{found} that {listed.file or 'the metadata'} names. Write all labels as numbers or as names."
    if len(words) == 1 < len(numbers) and not (listed and cells[index] in listed.names):
        return f"{found}. Correct or remove it, or if it is a class, {CONFIRM}"
    return None


def _named(cells: Sequence[str | int | float]) -> Labels:
    written = list(map(str, cells))
    numbers = {name: number for number, name in enumerate(sorted(set(written)))}
    return Labels(torch.tensor([numbers[name] for name in written], dtype=torch.int64), list(numbers))


def _unlisted(numbers: list[int]) -> Labels:
    if all(0 <= number < _MAX_POSITION for number in numbers):
        return Labels(torch.tensor(numbers, dtype=torch.int64))
    return _named(numbers)


def _through(listed: ClassList, numbers: list[int], place: Callable[[int], str]) -> Labels:
    names, used = listed.names, set(numbers)
    unnamed = {number for number in used if not (0 <= number < len(names) and names[number])}
    if listed.file and set(map(str, used)) <= set(names):
        if unnamed:
            return _named(numbers)
        if any(names[number] != str(number) for number in used):
            problem = (
                f"The labels from {place(0)} on may be the names in {listed.file} or their positions. "
                "Write the names as labels, and remove that file."
            )
            return _unlisted(numbers)._replace(label_problem=problem)
    if unnamed:
        index = next(index for index, number in enumerate(numbers) if number in unnamed)
        problem = (
            f"The label {numbers[index]} at {place(index)} has no name: {listed.file or 'the metadata'} "
            f"lists {len(names)} classes, counted from 0. Correct the label or the list."
        )
        return _unlisted(numbers)._replace(label_problem=problem)
    return Labels(torch.tensor(numbers, dtype=torch.int64), names)
