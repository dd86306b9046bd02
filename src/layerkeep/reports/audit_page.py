"""The report of an audit."""

from collections.abc import Mapping
from functools import partial

from matplotlib.figure import Figure
from PIL.Image import Image

from layerkeep.assessing.audit_result import Audit, layer_columns
from layerkeep.reports.drawing import literal, panels
from layerkeep.reports.page import Chapter, Column, Page, Picture, Table

_LAYERS_NOTE = (
    "“Alone” is the measured drift of the base with only that layer's update, and the whole drift is shared "
    "in proportion to it. Fragility is 2 · alone / ‖Δ‖², the layer's curvature along its update."
)
_DRIFT_NOTE = (
    "Drift is the KL divergence from the base's predictions to the tuned model's, in nats a sample or token."
)
_IMAGES_A_ROW = 5
_THUMBNAIL = (320, 320)


def thumbnail(image: Image) -> Image:
    """As large as the page draws it, since a photo at its full size takes seconds to draw."""
    image.thumbnail(_THUMBNAIL)
    return image


def audit_page(audit: Audit, title: str, warnings: list[str], images: Mapping[int, Image]) -> Page:
    """`images` holds the inputs that changed most, by their index, if they are images."""
    by_layer = layer_columns(audit)
    parts: list[Table | Picture] = [
        Picture("Drift by layer", partial(_plot_layers, audit)),
        Table(
            "Layers",
            [Column("layer"), *(Column(heading, "number") for heading in by_layer)],
            [[name, *(column[name] for column in by_layer.values())] for name in audit.layers],
            _LAYERS_NOTE,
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
            )
        )
    if images:
        parts.append(Picture("Their images", partial(_plot_images, audit, images)))
    return Page("audit", title, audit.verdict, warnings, [Chapter("", parts)], [_DRIFT_NOTE])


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
