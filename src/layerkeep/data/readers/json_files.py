"""The rows of a JSON Lines file, or of one JSON document, as objects."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from layerkeep.data.readers.columns import Columns
from layerkeep.data.readers.text_files import MAX_FILE_BYTES, MAX_LINE, lines_of
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.user_text import quoted_listing

_REMEDY = 'Write an array of objects, or one on each line, such as {"text": "...", "label": "..."}.'


def json_records(path: Path, columns: Columns, may_be_wrapped: bool) -> Iterator[tuple[int, dict[str, Any]]]:
    """With their lines, or their places in the array. If `may_be_wrapped`, one object may hold them all."""
    # A whole document is often one line.
    lines = enumerate(lines_of(path, longest=MAX_FILE_BYTES), start=1)
    filled = ((number, line) for number, line in lines if line.strip())
    head = list(itertools.islice(filled, 2))
    if not head:
        return
    first = head[0][1].strip()
    is_single = len(head) == 1 and (may_be_wrapped or first.startswith("["))
    is_spread = len(head) > 1 and first.startswith(("[", "{")) and not _is_whole_row(first, head[1][1])
    if is_single or is_spread:
        rows = enumerate(_rows_of(path, _parsed(path, "".join(lines_of(path, MAX_FILE_BYTES))), columns), 1)
    else:
        rows = ((number, _parsed(path, line, number)) for number, line in itertools.chain(head, filled))  # type: ignore[assignment]
    for number, row in rows:
        if not isinstance(row, dict):
            raise LayerkeepError(f"{path}, row {number} is not a JSON object. {_REMEDY}")
        yield number, row


def _is_whole_row(first: str, second: str) -> bool:
    """Whether the first line ends a value, and the second starts anew."""
    return first.endswith(("}", "]")) and not second.lstrip().startswith((",", "]", "}"))


def _parsed(path: Path, text: str, row: int | None = None) -> Any:
    if row and len(text) > MAX_LINE:
        raise LayerkeepError(f"{path}, line {row} is longer than {MAX_LINE:,} characters. Shorten it.")
    try:
        return json.loads(text.lstrip("\ufeff"), strict=False)
    except (ValueError, RecursionError) as error:
        place = f"row {row}" if row else f"line {getattr(error, 'lineno', 1)}"
        cause = getattr(error, "msg", "it is too large or too deep")
        raise LayerkeepError(f"{path}, {place} is not valid JSON ({cause}). {_REMEDY}") from error


def _rows_of(path: Path, document: Any, columns: Columns) -> list[Any]:
    if isinstance(document, dict):
        return _unwrapped(path, document, columns)
    if not isinstance(document, list):
        return [document]
    if all(isinstance(row, str) for row in document):
        return [{(*columns.inputs, "text")[0]: row} for row in document]
    if all(isinstance(row, list) for row in document):
        return _named(path, document[0], document[1:])
    return document


def _unwrapped(path: Path, document: dict[str, Any], columns: Columns) -> list[Any]:
    """The layouts in which pandas and web services write a table as one object."""
    values = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return _named(path, document["columns"], document["data"])
    if columns.recognised(list(document)):
        is_by_column = {*map(type, values)} in ({dict}, {list})
        return _from_columns(document) if is_by_column else [document]
    tables = [
        key for key, rows in document.items() if isinstance(rows, list) and rows and type(rows[0]) is dict
    ]
    if len(tables) > 1:
        raise LayerkeepError(f"{path} holds the tables {quoted_listing(tables)}. Save each to its own file.")
    if tables:
        return list(document[tables[0]])
    return values if values and all(isinstance(value, dict) for value in values) else [document]


def _from_columns(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Only the first row names every column, so that short columns cost nothing in the others."""
    rows: dict[str | int, dict[str, Any]] = {}
    for name, column in document.items():
        for key, cell in column.items() if isinstance(column, dict) else enumerate(column):
            rows.setdefault(key, {} if rows else dict.fromkeys(document))[name] = cell
    return list(rows.values())


def _named(path: Path, header: list[Any], rows: list[Any]) -> list[dict[str, Any]]:
    for number, row in enumerate(rows, start=1):
        if not isinstance(row, list) or len(row) != len(header):
            raise LayerkeepError(f"{path}, row {number} does not have {len(header)} values. {_REMEDY}")
    return [dict(zip(map(str, header), row, strict=True)) for row in rows]
