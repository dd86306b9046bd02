"""Results, which alone go to standard output."""

import json
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from layerkeep.system.user_text import printable

ROWS_SHOWN = 10
_TEXT_SHOWN = 80

# No markup: paths and names from users may hold square brackets.
stdout = Console(markup=False, highlight=False, emoji=False)


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_line(text: str) -> None:
    stdout.print(printable(text), soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], names: Sequence[str] = ()) -> None:
    """The columns in `names` hold text, which wraps between words. The table is as wide as that needs.

    Left to choose the widths, rich cuts long names short, even in a column with a `min_width`.
    """
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True)
    cells = [["-" if cell is None else printable(cell) for cell in row] for row in rows]
    columns = list(zip(headings, *cells, strict=True))
    widths = [max(cell_len(line) for cell in column for line in cell.split("\n")) for column in columns]
    least = [
        max([1, *(cell_len(word) for cell in column for word in cell.split())])
        if column[0] in names
        else width
        for column, width in zip(columns, widths, strict=True)
    ]
    for _ in range(sum(widths) + 2 * len(widths) + 2 - stdout.width):
        if wrappable := [place for place, width in enumerate(widths) if width > least[place]]:
            widths[max(wrappable, key=widths.__getitem__)] -= 1
    for heading, width in zip(headings, widths, strict=True):
        table.add_column(
            _wrapped(heading, width) if heading in names else heading,
            justify="left" if heading in names else "right",
            no_wrap=True,
        )
    for row in cells:
        table.add_row(*map(_wrapped, row, widths))
    table.width = stdout.measure(table, options=stdout.options.update_width(10_000_000)).maximum
    stdout.print(table, crop=False)


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False)


def shortened(text: str) -> str:
    text = " ".join(text.split())
    return f"{text[: _TEXT_SHOWN - 3]}..." if len(text) > _TEXT_SHOWN else text


def nats(drift: float | None) -> str:
    return "-" if drift is None else f"{drift:.3f}"


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"
