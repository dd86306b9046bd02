"""The table in an Excel workbook, with each cell as the CSV file of its sheet would have it."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from layerkeep.data.readers.columns import Columns
from layerkeep.data.readers.headers import Row, header_cells, under_header, without_empty_end
from layerkeep.system.errors import LayerkeepError, explaining, warn
from layerkeep.system.user_text import quoted_listing

WORKBOOK_ENDINGS = (".xlsx", ".xlsm")
MAX_UNPACKED_BYTES = 512 << 20
# A cell far to the right takes a few bytes in the file, and a whole row in memory.
MAX_CELLS = 20_000_000
_ESCAPED = re.compile("_x(00[01][0-9A-F])_")


class _Uncomputed(str):
    """The place of a formula that has no saved value, as in a workbook that a script wrote."""


def computed(cell: str) -> str:
    """For the cells that are used. In the other columns, such a formula does no harm."""
    if isinstance(cell, _Uncomputed):
        raise LayerkeepError(
            f"The formula in {cell} was saved without its value. Open the file in a spreadsheet program, "
            "and save it again."
        )
    return cell


def read_workbook(path: Path, columns: Columns) -> tuple[list[str], list[Row]]:
    """The header and the rows of the one sheet that has the data."""
    remedy = "Save it again as .xlsx without a password, or as CSV."
    # The archive, its XML and openpyxl's own checks each raise their own kinds of error.
    with explaining((Exception,), f"Could not read {path} as an Excel workbook", remedy):
        _refuse_if_too_large(path)
        with _visible_sheets(path, values=True) as saved, _visible_sheets(path, values=False) as written:
            found = {sheet.title: _rows(path, sheet, own) for sheet, own in zip(saved, written, strict=True)}
    sheets = {title: rows for title, rows in found.items() if rows}
    if not sheets:
        raise LayerkeepError(f"{path} holds no samples. Give data with at least one.")
    fits = {title: columns.recognised(header_cells(rows, columns)) for title, rows in sheets.items()}
    title, *rivals = [title for title, fit in fits.items() if fit == max(fits.values())]
    if rivals:
        raise LayerkeepError(
            f"Cannot tell which of the sheets {quoted_listing([title, *rivals])} in {path} holds the data. "
            "Hide the others, or save the one that you mean as CSV."
        )
    if others := [other for other in sheets if other != title]:
        warn(f"Read the sheet {title!r} of {path}, and left out {quoted_listing(others)}.")
    return under_header(path, sheets[title], columns)


def _refuse_if_too_large(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise LayerkeepError(
                f"{path} holds more than {MAX_UNPACKED_BYTES >> 20} MiB when unpacked. Save the sheet as CSV."
            )


@contextmanager
def _visible_sheets(path: Path, values: bool) -> Iterator[list[Any]]:
    """openpyxl gives either the saved values of the formulas, or the formulas themselves."""
    import openpyxl  # Only a workbook waits for it to load.

    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles and features that it would not save
        book = openpyxl.load_workbook(file, read_only=True, data_only=values, keep_links=False)
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in sheets:
            sheet.reset_dimensions()  # Some programs state too few rows, and openpyxl would stop there.
        yield sheets


def _rows(path: Path, saved: Any, written: Any) -> list[Row]:
    rows, count = [], 0
    for number, (cells, formulas) in enumerate(zip(saved.iter_rows(), written.iter_rows(), strict=True), 1):
        if (count := count + max(1, len(cells))) > MAX_CELLS:
            raise LayerkeepError(f"A sheet of {path} has more than {MAX_CELLS:,} cells. Save it as CSV.")
        texts = [
            # A formula that gave "" has no value either, but it has the type of text.
            _Uncomputed(f"{saved.title}!{formula.coordinate} of {path}")
            if formula.data_type == "f" and cell.value is None and cell.data_type == "n"
            else _text(cell)
            for cell, formula in zip(cells, formulas, strict=True)
        ]
        if without_empty_end(texts):
            rows.append((number, texts))
    return rows


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()  # as from JSON and Parquet
    if isinstance(value, int | float) and not value % 1:
        # The format 000 shows the number 7 as 007.
        digits = cell.number_format if re.fullmatch("0+", cell.number_format or "") else ""
        return str(int(value)).zfill(len(digits))
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return _ESCAPED.sub(lambda code: chr(int(code[1], 16)), str(value))
