"""Finding the header among the rows of a CSV file or a sheet."""

from collections import Counter
from pathlib import Path

from layerkeep.data.readers.columns import Columns, column_key
from layerkeep.system.errors import LayerkeepError, warn

Row = tuple[int, list[str]]
"""Its number in a spreadsheet, and its cells up to the last that is filled."""

HEAD_ROWS = 30


def without_empty_end(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def header_cells(rows: list[Row], columns: Columns) -> list[str]:
    return rows[header_place(rows[:HEAD_ROWS], columns)][1]


def under_header(
    path: Path, rows: list[Row], columns: Columns, separator: str | None = None
) -> tuple[list[str], list[Row]]:
    """The header, and the rows below it, none of them wider. A sheet has no `separator`."""
    start = header_place(rows[:HEAD_ROWS], columns)
    header, body = rows[start][1], []
    _question_title(path, rows[: start + HEAD_ROWS], start)
    keys = list(map(column_key, header))
    for number, cells in rows[start + 1 :]:
        if len(cells) > len(header) and separator:
            raise LayerkeepError(
                f"{path}, row {number} has {len(cells)} fields under a header of {len(header)} "
                f"(row {rows[start][0]}). Put a field that holds {separator!r} in double quotes, "
                "or name every column."
            )
        cells = cells[: len(header)]  # Beside a sheet's table there may be notes.
        # Files that were joined end to end repeat their header.
        is_header = len(cells) == len(keys) > 1 and all(map(_is_named, cells, keys))
        if any(cells) and not is_header:
            body.append((number, cells))
    return [name.strip() for name in header], body


def _is_named(cell: str, key: str) -> bool:
    return len(cell) < 200 and column_key(cell) == key


def _width(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row[1])


def _usual_width(rows: list[Row]) -> int:
    return Counter(map(_width, rows)).most_common(1)[0][0]


def header_place(rows: list[Row], columns: Columns) -> int:
    """Rows above the header are a title. They have fewer cells, unless the header is beyond doubt."""
    best, best_score, widest = None, 0, 0
    for place, (_, cells) in enumerate(rows):
        filled = [cell[:200] for cell in cells if cell.strip()]
        score = columns.recognised(filled)
        # A title of one word, such as "Images", yields to the header of a wider table.
        outdoes = score > best_score or (
            score == best_score > 0
            and widest == 1 < len(filled)
            and _usual_width(rows[place + 1 :] or rows) > 1
        )
        if outdoes and (len(filled) > widest or columns.surely_named(filled)):
            best, best_score = place, score
        widest = max(widest, len(filled))
    if best is not None:
        return best
    usual = _usual_width(rows)
    return next(place for place, row in enumerate(rows) if _width(row) >= usual)


def _question_title(path: Path, rows: list[Row], start: int) -> None:
    """Rows above the header that are as wide as those below it may be samples."""
    usual = _usual_width(rows[start + 1 :] or rows[start:])
    above = [row for row in rows[:start] if _width(row) >= usual and not row[1][0].startswith(("sep=", "# "))]
    if not above:
        return
    number, header = rows[start]
    below = {cell for _, cells in rows[start + 1 :] for cell in cells if cell.strip()}
    is_like_a_sample = any(not below.isdisjoint(cells) for _, cells in above)
    if is_like_a_sample or number == rows[start - 1][0] + 1:
        raise LayerkeepError(
            f"Cannot tell whether row {number} of {path} ({', '.join(header)[:60]!r}) is the header, and "
            f"row {above[0][0]} ({', '.join(above[0][1])[:60]!r}) a title or a sample. Start the file with "
            "its header, such as text,label."
        )
    warn(f"Took row {number} of {path} for the header, and what stands above the blank row for a title.")
