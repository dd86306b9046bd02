"""The rows of a CSV or TSV file, with its separator and its header found.

`csv.Sniffer` finds no separator under a title row, nor in a table of one column. So each separator is tried,
and the one that gives a header wins.
"""

import contextlib
import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from layerkeep.data.readers.columns import Columns
from layerkeep.data.readers.headers import HEAD_ROWS, Row, header_place, under_header, without_empty_end
from layerkeep.data.readers.text_files import MAX_FIELD, lines_of
from layerkeep.system.errors import LayerkeepError

_SEPARATORS = ",;\t|"


def read_delimited(path: Path, columns: Columns) -> tuple[list[str], list[Row]]:
    """The header, and the rows below it."""
    lines = list(lines_of(path))
    previous = csv.field_size_limit(MAX_FIELD)
    try:
        heads = {separator: _head(path, lines, separator, columns) for separator in _SEPARATORS}
        separator = max(heads, key=lambda each: _fit(heads[each], columns))
        rows = _all_rows(path, lines, separator, columns)
    finally:
        csv.field_size_limit(previous)  # It holds for the whole process.
    if not rows:
        raise LayerkeepError(f"{path} holds no samples. Give data with at least one.")
    return under_header(path, rows, columns, separator)


def _rows(
    path: Path, lines: Iterable[str], separator: str, columns: Columns, quoted: bool = True
) -> Iterator[Row]:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=separator, quoting=quoting, skipinitialspace=not columns.keeps_spaces, strict=True
    )
    number = 0
    try:
        for number, cells in enumerate(reader, start=1):
            if without_empty_end(cells):
                yield number, cells
    except csv.Error as error:
        if "field limit" in str(error):
            problem = f"a field of more than {MAX_FIELD:,} characters. Shorten it, or close its quote."
        else:
            problem = 'a stray or unclosed quote. Enclose the field in quotes, and write each " in it as "".'
        raise LayerkeepError(f"{path}, row {number + 1} has {problem}") from error


def _all_rows(path: Path, lines: list[str], separator: str, columns: Columns) -> list[Row]:
    if separator != "\t":
        return list(_rows(path, lines, separator, columns))
    # Spreadsheets quote the fields of a TSV file. Many programs do not, and then a quote is only text.
    plain = list(_rows(path, lines, separator, columns, quoted=False))
    widths = {len(cells) for _, cells in plain}
    may_be_plain = len(widths) == 1 and widths != {1}
    try:
        rows = list(_rows(path, lines, separator, columns))
    except LayerkeepError:
        if may_be_plain:
            return plain
        raise
    return plain if may_be_plain and len(plain) != len(rows) else rows


def _head(path: Path, lines: list[str], separator: str, columns: Columns) -> tuple[list[Row], bool]:
    """The first rows, and whether they were read without a fault."""
    rows: list[Row] = []
    with contextlib.suppress(LayerkeepError):
        for row in itertools.islice(_rows(path, lines, separator, columns), HEAD_ROWS):
            rows.append(row)
        return rows, True
    return rows, False


def _fit(head: tuple[list[Row], bool], columns: Columns) -> tuple[int, bool, int, bool, int]:
    """How much the rows that a separator gives look like a table."""
    rows, faultless = head
    if not rows:
        return (-1, False, 0, False, 0)
    start = header_place(rows, columns)
    header = rows[start][1]
    fitting = sum(len(cells) == len(header) for _, cells in rows[start:])
    return columns.recognised(header), len(header) > 1, fitting, faultless, len(header)
