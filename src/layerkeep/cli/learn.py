"""`layerkeep learn`"""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from layerkeep.apps.classifier.folder.manifest import ModelFolder, Version
from layerkeep.apps.classifier.folder.update_summary import UpdateSummary
from layerkeep.apps.classifier.learning.options import StartOptions, UpdateOptions
from layerkeep.cli.notices import only_results_on_stdout, print_note, print_warning, progress_bars
from layerkeep.cli.options import (
    DataDir,
    Device,
    Folder,
    InputColumn,
    JsonFlag,
    LabelColumn,
    LabelledData,
    LabelSeparator,
)
from layerkeep.cli.output import nats, percent, print_json, print_line, print_table
from layerkeep.system.user_text import listing

_LAYERS_SHOWN = 3
_CLASSES_SHOWN = 8

_first = partial(typer.Option, rich_help_panel="For a new folder")
_training = partial(typer.Option, rich_help_panel="Training")


def learn(
    folder: Folder,
    data: LabelledData,
    model: Annotated[
        str | None,
        _first("--model", metavar="MODEL", help="The model to start from: a hub name or a folder."),
    ] = None,
    calibration: Annotated[
        str | None,
        _first(
            metavar="DATA", help="MODEL is your own classifier: keep its classes, given some of their data."
        ),
    ] = None,
    classes: Annotated[
        Path | None, _first(metavar="FILE", help="Your classifier's class names, one a line, in order.")
    ] = None,
    weights: Annotated[Path | None, _first(metavar="FILE", help="Load these weights into MODEL.")] = None,
    image_size: Annotated[int | None, _first(min=1, metavar="N", help="The images' side in pixels.")] = None,
    max_length: Annotated[
        int | None, _first(min=2, metavar="N", help="Cut texts to N tokens. Default: the model's limit.")
    ] = None,
    budget: Annotated[
        float | None, _training(metavar="NATS", help="The drift on earlier data that this update may cause.")
    ] = None,
    replay: Annotated[
        int | None, _training(metavar="N", help="From now on, keep N samples in the folder to rehearse.")
    ] = None,
    epochs: Annotated[
        int | None,
        _training(metavar="N", help="Train the backbone for N passes. Default: none."),
    ] = None,
    seed: Annotated[int, _training(metavar="N", help="Fixes the validation split and the training.")] = 0,
    correct: Annotated[
        bool, typer.Option("--correct", help="DATA was learned before, and now has the right labels.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Use the update even if it looks harmful, or is a repeat.")
    ] = False,
    input_column: InputColumn = None,
    label_column: LabelColumn = None,
    label_separator: LabelSeparator = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Teach the model in DIR new data, as its next version."""
    from layerkeep.apps.classifier.learning.updating import correct_in, learn_into
    from layerkeep.apps.classifier.learning.user_data import DataReader

    settings = UpdateOptions(
        budget=budget, replay=replay, epochs=epochs, seed=seed, device=device, force=force
    )
    start = StartOptions(model, calibration, classes, weights, image_size, max_length)
    reader = DataReader.of(input_column, label_column, label_separator, data_dir)
    with only_results_on_stdout(), progress_bars() as show:
        if correct:
            *adopted, version = [correct_in(folder, data, reader, settings, show)]
        else:
            *adopted, version = learn_into(folder, data, reader, start, settings, show)
    if budget and not epochs:
        print_note("--budget limits the training of the backbone. Add --epochs to train it.")
    current = ModelFolder(folder).manifest.current
    if as_json:
        first = _document(adopted[0]) if adopted else None
        print_json(_document(version) | {"current": current, "adopted": first})
    else:
        for own in adopted:
            print_line(
                f"Kept your classifier's {len(own.account.new_classes)} classes as version {own.number}: "
                f"{percent(own.account.validation_accuracy)}% right on the calibration data."
            )
        _print_summary(folder, version)
    for own in adopted:
        for warning in own.account.warnings:
            print_warning(f"On the calibration data: {warning}")
    for warning in version.account.warnings:
        print_warning(warning)
    undo = shlex.join(["layerkeep", "rollback", str(folder)])
    if current == version.parent:
        print_note(
            f"Version {version.number} is saved but not in use: {folder} stays at version {current}. Check "
            f"it with `layerkeep evaluate --version {version.number}`. To use it: {undo} {version.number}",
            "red",
        )
        raise typer.Exit(1)
    if version.account.warnings and version.parent is not None:
        print_note(f"Check it with `layerkeep evaluate`. To undo this update: {undo}")


def _document(version: Version) -> dict[str, Any]:
    return {"version": version.number, "parent": version.parent} | version.account.model_dump()


def _print_summary(folder: Path, version: Version) -> None:
    summary = version.account
    lines = {"new classes": listing(summary.new_classes) or "none"}
    lines["known classes"] = listing(summary.known_classes) or "none"
    if version.action == "correct":
        done = f"corrected {summary.corrected} of {summary.samples}"
        lines |= {"emptied classes": listing(list(summary.renamed))} if summary.renamed else {}
    else:
        done = f"learned {summary.samples}"
        lines["validation accuracy"] = (
            "too few samples to hold any out"
            if summary.validation_accuracy is None
            else f"{percent(summary.validation_accuracy)}% of {summary.validation_samples} held-out samples"
        )
    lines |= _backbone_lines(summary)
    if summary.kept_samples:
        lines["kept for replay"] = f"{summary.kept_samples} samples"
    if summary.old_accuracy is not None:
        taken = sum(each.taken_by_new for each in summary.forecast.values()) / len(summary.forecast)
        lines["old classes"] = (
            f"{percent(summary.old_accuracy)}% by cross-validation"
            + " at best" * summary.forecast_reads_high
            + (f", after losing {percent(taken)} points to the new ones" if summary.new_classes else "")
            + ", if their features held still" * (summary.backbone == "trained")
        )
    print_line(f"Version {version.number} of {folder} {done} samples in {summary.seconds:.0f} s.")
    for label, text in lines.items():
        print_line(f"  {label:<21}{text}")
    if summary.forecast:
        _print_forecast(summary)
        scope = "That is on samples like those learned. Others can fare far worse"
        if summary.forecast_reads_high:
            scope = "That misses most mistakes of the classes from your own classifier or from format 1"
        print_line(f"{scope}: measure them with `layerkeep evaluate`.")


def _backbone_lines(summary: UpdateSummary) -> dict[str, str]:
    if summary.backbone != "trained":
        return {"backbone": "unchanged"}
    moved = [f"{name} {100 * change:.2g}%" for name, change in summary.moved_layers.items() if change]
    drift = "no earlier data" if summary.drift is None else f"{nats(summary.drift)} nats on the earlier data"
    return {
        "backbone": "trained",
        "forecast drift": drift,
        "layers that moved": listing(moved, _LAYERS_SHOWN) or "none",
    }


def _print_forecast(summary: UpdateSummary) -> None:
    ranked = sorted(summary.forecast.items(), key=lambda item: (-item[1].taken_by_new, item[1].accuracy))
    print_table(
        ("old class", "estimate (%)", "lost to new classes", "mostly mistaken for"),
        (
            (name, percent(each.accuracy), percent(each.taken_by_new), each.rival)
            for name, each in ranked[:_CLASSES_SHOWN]
        ),
        names=["old class", "mostly mistaken for"],
    )
    if len(ranked) > _CLASSES_SHOWN:
        print_line(f"These lose the most. --json and `layerkeep report` give all {len(ranked)} old classes.")
