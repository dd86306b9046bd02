"""What a report holds: figures, and tables as people read them, as CSV and as LaTeX."""

import base64
import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from matplotlib.figure import Figure
from PIL import Image, ImageOps

from layerkeep.system.text_table import number
from layerkeep.system.user_text import printable, spreadsheet_cell

_THUMBNAIL_SIZE = 200
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    # After a line break, LaTeX would take a bracket or a star for an option.
    | {"[": "{[}", "]": "{]}", "*": "{*}", "<": "$<$", ">": "$>$", "|": "$|$", "“": "``", "”": "''"}
    | {"α": r"$\alpha$", "β": r"$\beta$", "κ": r"$\kappa$", "ρ": r"$\rho$"}
    | {"±": r"$\pm$", "−": "$-$", "×": r"$\times$", "≤": r"$\le$"}
)


class Column(NamedTuple):
    """`percent`, `points` (signed), `spread` and `interval` hold fractions, and show them times 100.

    A `passage` is a text that keeps its line breaks.
    """

    heading: str
    kind: Literal["text", "passage", "count", "number", "percent", "points", "spread", "interval"] = "text"

    def shown(self, value: Any) -> str:
        if value is None:
            return ""
        match self.kind:
            case "number":
                return number(value)
            case "percent":
                return _decimal(value)
            case "points":
                return _decimal(value, "+")
            case "spread":
                return _decimal(value.mean) + ("" if value.std is None else f" ± {_decimal(value.std)}")
            case "interval":
                return " to ".join(_decimal(end, "+") for end in value)
        return printable(value, keep="\n" * (self.kind == "passage"))

    def exported_headings(self) -> list[str]:
        endings = {"spread": [" mean", " std"], "interval": [" low", " high"]}.get(self.kind, [""])
        return [spreadsheet_cell(self.heading + ending) for ending in endings]

    def exported(self, value: Any) -> list[str]:
        if value is None:
            return [""] * len(self.exported_headings())
        if self.kind in ("text", "passage"):
            return [spreadsheet_cell(str(value))]
        if self.kind in ("count", "number"):
            return [str(value)]
        parts = (value.mean, value.std) if self.kind == "spread" else value
        parts = parts if isinstance(parts, tuple) else (parts,)
        return ["" if part is None else f"{100 * part:.4f}" for part in parts]


@dataclass(frozen=True)
class Table:
    """One that is `folded` is detail, which the page opens on a click."""

    title: str
    columns: list[Column]
    rows: list[list[Any]]
    note: str = ""
    folded: bool = False

    @property
    def headings(self) -> list[str]:
        return [printable(column.heading) for column in self.columns]

    @property
    def text_headings(self) -> list[str]:
        return [column.heading for column in self.columns if column.kind == "text"]

    @property
    def shown_rows(self) -> list[list[str]]:
        return [[column.shown(value) for column, value in self._cells(row)] for row in self.rows]

    def without_empty_columns(self) -> "Table":
        columns = range(len(self.columns))
        kept = [index for index in columns if any(row[index] not in (None, "") for row in self.rows)]
        rows = [[row[index] for index in kept] for row in self.rows]
        return replace(self, columns=[self.columns[index] for index in kept], rows=rows)

    def csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(heading for column in self.columns for heading in column.exported_headings())
        for row in self.rows:
            writer.writerow(cell for column, value in self._cells(row) for cell in column.exported(value))
        return text.getvalue()

    def latex(self) -> str:
        """A tabular for the booktabs package."""
        head, *body = (
            " & ".join(cell.translate(_LATEX) for cell in row) + r" \\"
            for row in [self.headings, *self.shown_rows]
        )
        alignment = "".join("l" if column.kind == "text" else "r" for column in self.columns)
        opening = rf"\begin{{tabular}}{{{alignment}}}"
        return "\n".join(
            [opening, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""]
        )

    def _cells(self, row: list[Any]) -> list[tuple[Column, Any]]:
        return list(zip(self.columns, row, strict=True))


def _decimal(fraction: float, sign: str = "") -> str:
    return f"{100 * fraction:{sign}z.1f}".replace("-", "−")


@dataclass(frozen=True)
class Picture:
    """It is drawn only when written, so that one figure is in memory at a time."""

    title: str
    draw: Callable[[], Figure]
    note: str = ""


class Thumbnail(NamedTuple):
    jpeg: str
    """In base 64."""
    place: str
    caption: dict[str, str]

    @classmethod
    def of(cls, image: Image.Image, place: str, caption: dict[str, str]) -> Self:
        small, file = ImageOps.contain(image, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)), io.BytesIO()
        Image.frombytes(small.mode, small.size, small.tobytes()).save(file, "JPEG")  # without its metadata
        return cls(base64.b64encode(file.getvalue()).decode(), place, caption)


@dataclass(frozen=True)
class Gallery:
    title: str
    thumbnails: list[Thumbnail]
    note: str = ""


Part = Table | Picture | Gallery


@dataclass(frozen=True)
class Chapter:
    """The one without a title is about the whole. The others are a sweep's cases."""

    title: str
    parts: Sequence[Part]


@dataclass(frozen=True)
class Page:
    kind: Literal["run", "sweep", "profile", "model", "audit", "evaluation", "comparison"]
    title: str
    verdict: list[str]
    warnings: list[str]
    chapters: list[Chapter]
    notes: list[str] = field(default_factory=list)
    document: Callable[[], dict[str, Any]] = field(default=dict)
    """The figures for --json, gathered only if that is asked for."""
