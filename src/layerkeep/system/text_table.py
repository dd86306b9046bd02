"""Results as plain text."""

import math
from collections.abc import Sequence


def number(value: float) -> str:
    if math.isnan(value):
        return "undefined"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.3g}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left and the others right."""
    from rich import console, rule, table  # only printing waits for it

    laid_out = table.Table(box=None, pad_edge=False)
    for place, heading in enumerate(header):
        laid_out.add_column(heading, justify="right" if place else "left")
    laid_out.add_row(*[rule.Rule(characters="-")] * len(header))
    for row in rows:
        laid_out.add_row(*row)
    lines = console.Console(width=1_000_000, markup=False, emoji=False).render_lines(laid_out, pad=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)


def finite_or_none(value: float | None) -> float | None:
    """JSON has no NaN."""
    return value if value is not None and math.isfinite(value) else None
