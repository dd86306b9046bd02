"""The report of a model folder."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from layerkeep.apps.classifier.folder.manifest import Manifest, Version, read_manifest
from layerkeep.reports.drawing import name_ticks, panels, style
from layerkeep.reports.page import Chapter, Column, Page, Picture, Table

_MOST_LAYERS = 40


def model_page(folder: Path) -> Page:
    manifest = read_manifest(folder)
    lineage, current = manifest.lineage(), manifest.in_use
    classes = [[name, number] for name, number in manifest.first_taught().items()]
    parts: list[Table | Picture] = [_versions_table(manifest)]
    if len(lineage) > 1:
        note = "The versions that led to the one in use. Each accuracy is on that update's own held-out data."
        parts.append(Picture("New accuracy against drift", partial(_plot_updates, lineage), note))
    if moved := dict(list(current.account.moved_layers.items())[:_MOST_LAYERS]):
        note = f"How far version {current.number} moved each layer, relative to the norm of its weights."
        parts.append(Picture("Moved layers", partial(_plot_movement, moved), note))
    if forecast := sorted(current.account.forecast.items(), key=lambda item: item[1].accuracy):
        columns = [
            Column("class"),
            Column("accuracy (%)", "percent"),
            Column("taken by new classes (%)", "percent"),
        ]
        note = "By cross-validation on the samples that were learned. Other inputs can fare far worse."
        rows = [[name, each.accuracy, each.taken_by_new, each.rival] for name, each in forecast]
        parts.append(
            Table("Forecast for the old classes", [*columns, Column("mostly mistaken for")], rows, note)
        )
    parts.append(Table("Classes", [Column("class"), Column("since version", "count")], classes, folded=True))
    warnings = [f"Version {each.number}: {warning}" for each in lineage for warning in each.account.warnings]
    notes = [
        f"Started from {manifest.origin.model.name}.",
        "The folder keeps no test data, so there is no accuracy matrix. The drift is a forecast, which can "
        "be off by several times: measure old classes with `layerkeep evaluate`.",
    ]
    verdict = _verdict(current, len(classes))
    return Page("model", folder.resolve().name, verdict, warnings, [Chapter("", parts)], notes)


def _verdict(version: Version, classes: int) -> list[str]:
    account, count = version.account, len(version.account.warnings)
    figures = []
    if account.validation_accuracy is not None:
        figures.append(
            f"Its accuracy is {100 * account.validation_accuracy:.1f}% on {account.validation_samples} "
            "held-out samples of its own data."
        )
    if account.old_accuracy is not None:
        bound = " at best" * account.forecast_reads_high
        figures.append(
            f"Cross-validation on their own data gives the old classes {account.old_accuracy:.1%}{bound}."
        )
    if account.drift is not None:
        figures.append(f"The forecast drift on earlier data is {account.drift:.3f} nats.")
    safety = (
        "Its update gave warnings: check it before you ship it." if count else "Its update gave no warning."
    )
    opening = f"Version {version.number} is in use, and knows {classes} classes. {safety}"
    return [opening, " ".join(figures)] if figures else [opening]


def _versions_table(manifest: Manifest) -> Table:
    columns = [Column("version", "count"), Column("from", "count"), Column("date"), Column("data")]
    columns += [Column("samples", "count"), Column("new classes", "count")]
    columns += [Column("validation (%)", "percent"), Column("drift (nats)", "number")]
    columns += [Column("warnings", "count"), Column("state")]
    rows = []
    for version in manifest.versions:
        account = version.account
        origin = [version.number, version.parent, f"{version.created:%Y-%m-%d}", version.data]
        figures = [account.samples, len(account.new_classes), account.validation_accuracy, account.drift]
        rows.append([*origin, *figures, len(account.warnings), "in use" * (version is manifest.in_use)])
    return Table("Versions", columns, rows)


def _plot_updates(lineage: Sequence[Version]) -> Figure:
    figure, row = panels(2)
    accuracies = {v.number: 100 * a for v in lineage if (a := v.account.validation_accuracy) is not None}
    drifts = {each.number: each.account.drift for each in lineage if each.account.drift is not None}
    series = {"validation accuracy (%)": accuracies, "forecast drift (nats)": drifts}
    for index, (axes, (name, values)) in enumerate(zip(row, series.items(), strict=True)):
        axes.bar(list(values), list(values.values()), width=0.6, color=style(index)["color"])
        axes.set(xlabel="version", ylabel=name, xlim=(lineage[0].number - 0.5, lineage[-1].number + 0.5))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _plot_movement(moved: Mapping[str, float]) -> Figure:
    figure, (axes,) = panels()
    axes.bar(range(len(moved)), [100 * share for share in moved.values()], color=style(0)["color"])
    name_ticks(axes, list(moved))
    axes.set(ylabel="change (%)")
    return figure
