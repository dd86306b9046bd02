"""The pages of `layerkeep evaluate` and `layerkeep compare`."""

from collections.abc import Sequence
from typing import Any

from layerkeep.apps.classifier.learning.comparison import VersionComparison
from layerkeep.apps.classifier.learning.evaluation import Evaluation
from layerkeep.data.examples import Examples
from layerkeep.reports.page import Chapter, Column, Gallery, Page, Part, Table, Thumbnail

_MOST_THUMBNAILS = 300
_MOST_PAIRS = 20
_LONG_TABLE = 25


def evaluation_page(found: Evaluation, title: str, warnings: list[str], examples: Examples) -> Page:
    parts: list[Part] = []
    if found.confused:
        pairs = [[pair.label, pair.predicted, pair.samples] for pair in found.confused[:_MOST_PAIRS]]
        columns = [Column("class"), Column("mistaken for"), Column("samples", "count")]
        parts.append(Table("The most confused pairs", columns, pairs))
    classes = [
        [name, each.version, each.samples, found.precision[name], each.accuracy]
        for name, each in sorted(found.by_class.items(), key=lambda item: item[1].accuracy or 0)
    ]
    columns = [Column("class"), Column("taught by version", "count"), Column("samples", "count")]
    columns += [Column("precision (%)", "percent"), Column("recall (%)", "percent")]
    note = "Lowest recall first. Precision is the share of the answers with that class that are right."
    parts.append(Table("Classes", columns, classes, note, folded=len(classes) > _LONG_TABLE))
    columns = [Column("label"), Column("answer"), Column("probability (%)", "percent")]
    rows = [
        (each.row, each.input, [_names(each.labels), _names(each.predicted), each.probability])
        for each in found.mistakes
    ]
    note = "The surest first. A sure mistake is often a wrong label, which `layerkeep learn --correct` mends."
    parts += _inputs("Mistakes", note, columns, rows, examples)
    return Page("evaluation", title, found.verdict, warnings, [Chapter("", parts)])


def comparison_page(found: VersionComparison, title: str, examples: Examples) -> Page:
    first, second = (f"version {number}" for number in found.versions)
    parts: list[Part] = []
    if moved := [
        [name, each.samples, each.before, each.after, each.after - each.before]
        for name, each in found.by_class.items()
        if each.before != each.after
    ]:
        columns = [Column("class"), Column("samples", "count"), Column(f"{first} (%)", "percent")]
        columns += [Column(f"{second} (%)", "percent"), Column("change", "points")]
        moved.sort(key=lambda row: row[-1])  # type: ignore[arg-type, return-value]
        parts.append(Table("Classes whose recall changed", columns, moved, folded=len(moved) > _LONG_TABLE))
    for effect in dict.fromkeys(change.effect for change in found.changed):
        own = slice(effect is None, None)
        rows = [
            (each.row, each.input, [_names(each.labels or []), _names(each.before), _names(each.after)][own])
            for each in found.changed
            if each.effect == effect
        ]
        columns = [Column("label"), Column(first), Column(second)][own]
        parts += _inputs((effect or "changed").capitalize(), "", columns, rows, examples)
    return Page("comparison", title, found.verdict, [], [Chapter("", parts)])


def _inputs(
    title: str,
    note: str,
    columns: list[Column],
    rows: Sequence[tuple[int, str, list[Any]]],
    examples: Examples,
) -> list[Part]:
    """A table of texts, or thumbnails of images with their table folded beneath."""
    if not rows:
        return []
    title, cells = f"{title} ({len(rows)})", [[*own, shown] for _, shown, own in rows]
    if examples.kind == "text":
        return [Table(title, [*columns, Column("input")], cells, note)]
    thumbnails = [
        Thumbnail.of(
            examples.read(row),
            shown,
            {column.heading: column.shown(cell) for column, cell in zip(columns, own, strict=True)},
        )
        for row, shown, own in rows[:_MOST_THUMBNAILS]
    ]
    if len(rows) > _MOST_THUMBNAILS:
        note = f"{note} The first {_MOST_THUMBNAILS} are shown, and the table lists all."
    return [
        Gallery(title, thumbnails, note),
        Table("Their files", [*columns, Column("input")], cells, folded=True),
    ]


def _names(classes: Sequence[str]) -> str:
    return ", ".join(classes) or "(none of these)"
