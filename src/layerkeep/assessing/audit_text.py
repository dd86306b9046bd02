"""An audit as a terminal shows it: the verdict, the abilities and the answers, and then the layers."""

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING

from layerkeep.assessing.abilities.shares import AGAINST_THE_BASE, Ability, Example
from layerkeep.system.text_table import number, table
from layerkeep.system.user_text import printable

if TYPE_CHECKING:
    from layerkeep.assessing.audit_result import Audit

_SHOWN_CHARACTERS, _WIDTH, _MOST_LINES = 48, 100, 5
_MOST_ABILITIES = 24


def as_text(audit: "Audit") -> str:
    parts = ["\n".join(map(printable, audit.verdict))]
    if audit.abilities:
        parts.append(_abilities(audit.abilities))
    if scores := task_rows(audit):
        rows = [[printable(task), printable(metric), *map(_figure, both)] for task, metric, *both in scores]
        parts.append(table(["task", "metric", "before", "after"], rows))
    parts += map(_example, audit.examples)
    columns = layer_columns(audit)
    layers = [[name, *(_figure(column[name]) for column in columns.values())] for name in audit.layers]
    parts.append(table(["layer", *columns], layers))
    if audit.changes and not audit.examples:
        changes = [
            [_end_of(change.input), number(change.drift), printable(change.before), printable(change.after)]
            for change in audit.changes
        ]
        parts.append(table(["most changed input", "drift", "before", "after"], changes))
    return "\n\n".join(parts)


def layer_columns(audit: "Audit") -> dict[str, Mapping[str, float | None]]:
    """The figures by layer, under their headings."""
    columns: dict[str, Mapping[str, float | None]]
    columns = {"drift": audit.layers, "alone": audit.alone, "‖Δ‖": audit.moved, "fragility": audit.fragility}
    if audit.eigenvalues:
        columns["top eigenvalue"] = audit.eigenvalues
    return columns


def task_rows(audit: "Audit") -> list[tuple[str, str, float | None, float | None]]:
    return [
        (task, metric, both["before"], both["after"])
        for task, metrics in audit.tasks.items()
        for metric, both in metrics.items()
    ]


def ranked(abilities: Mapping[str, Ability]) -> list[tuple[str, Ability]]:
    """Those that are lost go first, and the rest by their change."""
    return sorted(abilities.items(), key=lambda each: (not each[1].is_lost, each[1].after - each[1].before))


def finding(ability: Ability) -> str:
    if ability.source in AGAINST_THE_BASE:
        return "against the base's answers"
    return "lost" if ability.is_lost else "improved" * (ability.is_clear and ability.after > ability.before)


def _abilities(abilities: Mapping[str, Ability]) -> str:
    rows = [
        [
            printable(name),
            f"{each.count:,}",
            f"{each.before:.0%}",
            f"{each.after:.0%}",
            f"{100 * (each.after - each.before):+z.0f}",
            " to ".join(f"{100 * end:+z.0f}" for end in each.interval),
            finding(each),
        ]
        for name, each in ranked(abilities)[:_MOST_ABILITIES]
    ]
    rest = f"\n{len(abilities) - len(rows):,} more are on the page and in the JSON." * (
        len(abilities) > len(rows)
    )
    return table(["ability", "inputs", "before", "after", "change", "95% interval", ""], rows) + rest


def _example(example: Example) -> str:
    """Every line of an answer is indented, so that none can pass for one of ours."""
    heading = f"[{example.ability}] " * bool(example.ability) + example.prompt
    fields = {
        "": heading,
        "  wanted: ": example.expected,
        "  before: ": example.before,
        "  after:  ": example.after,
    }
    return "\n".join(
        textwrap.fill(
            printable(text) or "(nothing)",
            _WIDTH,
            initial_indent=label or "> ",
            subsequent_indent=" " * (len(label) or 2),
            max_lines=_MOST_LINES,
            placeholder=" …",
        )
        for label, text in fields.items()
        if text is not None
    )


def _figure(value: float | None) -> str:
    return "-" if value is None else number(value)


def _end_of(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _SHOWN_CHARACTERS else f"…{text[1 - _SHOWN_CHARACTERS :]}"
