"""The report of an audit."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from PIL.Image import Image

from layerkeep.assessing.audit_result import Audit
from layerkeep.assessing.audit_text import finding, layer_columns, ranked, task_rows
from layerkeep.reports.drawing import literal, panels
from layerkeep.reports.page import Chapter, Column, Page, Picture, Table

_ABILITIES_NOTE = (
    "The change and its paired interval are in points. An ability is called lost only where chance does not "
    "explain the change, allowing for the number of abilities."
)
_CHECKS_NOTE = (
    "The checks ship with layerkeep and are model-labelled. They are graded by content, in any style."
)
_LAYERS_NOTE = (
    "“Alone” is the measured drift of the base with only that layer's update, and the whole drift is shared "
    "in proportion to it. Fragility is 2 · alone / ‖Δ‖², the layer's curvature along its update."
)
_DRIFT_NOTE = (
    "Drift is the KL divergence from the base's predictions to the tuned model's, in nats a sample or token."
)
_MOST_BARS, _LONGEST_NAME = 30, 40
_IMAGES_A_ROW = 5
_THUMBNAIL = (320, 320)


def thumbnail(image: Image) -> Image:
    """As large as the page draws it, since a photo at its full size takes seconds to draw."""
    image.thumbnail(_THUMBNAIL)
    return image


def audit_page(audit: Audit, title: str, warnings: list[str], images: Mapping[int, Image]) -> Page:
    """`images` holds the inputs that changed most, by their index, if they are images."""
    parts: list[Table | Picture] = []
    if audit.abilities:
        parts += [Picture("Abilities", partial(_plot_abilities, audit)), _abilities(audit)]
    if audit.tasks:
        columns = [Column("task"), Column("metric"), Column("before", "number"), Column("after", "number")]
        parts.append(Table("Tasks", columns, list(map(list, task_rows(audit))), "By lm-evaluation-harness."))
    if audit.examples:
        parts.append(_examples(audit))
    if images:
        parts.append(Picture("The images that changed most", partial(_plot_images, audit, images)))
    by_layer = layer_columns(audit)
    parts += [
        Picture("Drift by layer", partial(_plot_layers, audit)),
        Table(
            "Layers",
            [Column("layer"), *(Column(heading, "number") for heading in by_layer)],
            [[name, *(column[name] for column in by_layer.values())] for name in audit.layers],
            _LAYERS_NOTE,
            folded=True,
        ),
    ]
    if audit.changes:
        parts.append(
            Table(
                "The inputs that changed most",
                [Column("input"), Column("drift", "number"), Column("before"), Column("after")],
                [[change.input, change.drift, change.before, change.after] for change in audit.changes],
                "With the likeliest prediction of each model. For a language model, the text ends before the "
                "token that changed most.",
                folded=bool(audit.examples),
            )
        )
    notes = [_CHECKS_NOTE] * ("checks" in audit.totals) + [_DRIFT_NOTE]
    return Page("audit", title, audit.verdict, warnings, [Chapter("", parts)], notes)


def _abilities(audit: Audit) -> Table:
    columns = [
        *(Column("ability"), Column("inputs", "count"), Column("before (%)", "percent")),
        *(Column("after (%)", "percent"), Column("change", "points"), Column("95% interval", "interval")),
        *(Column("turned wrong", "count"), Column("turned right", "count"), Column("finding")),
    ]
    rows = [
        [
            *(name, each.count, each.before, each.after, each.after - each.before, each.interval),
            *(each.turned_wrong, each.turned_right, finding(each)),
        ]
        for name, each in ranked(audit.abilities)
    ]
    return Table("The share that is right", columns, rows, _ABILITIES_NOTE).without_empty_columns()


def _examples(audit: Audit) -> Table:
    columns = [Column(heading, "passage") for heading in ("ability", "input", "wanted", "before", "after")]
    rows = [[each.ability, each.prompt, each.expected, each.before, each.after] for each in audit.examples]
    note = "Those that were lost go first." * any(each.is_lost for each in audit.examples)
    return Table("Answers, old beside new", columns, rows, note).without_empty_columns()


def _plot_abilities(audit: Audit) -> Figure:
    shown = ranked(audit.abilities)[:_MOST_BARS]
    figure, (axes,) = panels(1, width=10, height=1.1 + 0.34 * len(shown))
    places = np.arange(len(shown))
    axes.barh(places - 0.2, [100 * each.before for _, each in shown], 0.4, color="#b0b7bf", label="before")
    for is_lost, colour, label in ((False, "#0072b2", "after"), (True, "#d55e00", "after, and lost")):
        if own := [place for place, (_, each) in enumerate(shown) if each.is_lost == is_lost]:
            widths = [100 * shown[place][1].after for place in own]
            axes.barh(places[own] + 0.2, widths, 0.4, color=colour, label=label)
    axes.set_yticks(places, [literal(name[:_LONGEST_NAME]) for name, _ in shown])
    axes.set(xlabel="right answers (%)", xlim=(0, 100), ylim=(len(shown) - 0.4, -0.6))
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure


def _plot_layers(audit: Audit) -> Figure:
    figure, row = panels(3, width=10, height=min(40.0, 1.2 + 0.28 * len(audit.layers)))
    titles = {"drift": "drift (nats)", "‖Δ‖": "moved, ‖Δ‖", "fragility": "fragility"}
    for axes, (heading, title) in zip(row, titles.items(), strict=True):
        values = layer_columns(audit)[heading]
        axes.barh(range(len(values)), [value or 0 for value in values.values()], color="#0072b2")
        axes.set(title=title, yticks=[])
        axes.locator_params("x", nbins=4)
        axes.invert_yaxis()
    row[0].set_yticks(range(len(audit.layers)), map(literal, audit.layers))
    return figure


def _plot_images(audit: Audit, images: Mapping[int, Image]) -> Figure:
    rows = -(-len(images) // _IMAGES_A_ROW)
    figure = Figure(figsize=(10, 2.5 * rows), layout="constrained")
    for place, change in enumerate(audit.changes, start=1):
        axes = figure.add_subplot(rows, _IMAGES_A_ROW, place)
        axes.imshow(images[change.index])
        axes.set_title(f"{literal(change.before)}\n→ {literal(change.after)}", size=8)
        axes.set_axis_off()
    return figure
