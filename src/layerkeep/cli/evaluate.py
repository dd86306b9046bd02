"""`layerkeep evaluate`"""

from typing import TYPE_CHECKING, Annotated

import typer

from layerkeep.cli.notices import counting, only_results_on_stdout, print_note, print_warning
from layerkeep.cli.options import (
    DataDir,
    Device,
    Folder,
    Html,
    InputColumn,
    JsonFlag,
    LabelColumn,
    LabelledData,
    LabelSeparator,
    Reject,
    VersionNumber,
)
from layerkeep.cli.output import ROWS_SHOWN, percent, print_json, print_line, print_table, shortened
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.user_text import listing

if TYPE_CHECKING:
    from layerkeep.apps.classifier.learning.evaluation import Evaluation


def evaluate(
    folder: Folder,
    data: LabelledData,
    version: VersionNumber = None,
    min_accuracy: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Exit with status 1 below this accuracy on unseen samples."),
    ] = None,
    reject: Reject = None,
    html: Html = None,
    input_column: InputColumn = None,
    label_column: LabelColumn = None,
    label_separator: LabelSeparator = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Measure the model on labelled data: accuracy, each class's precision and recall, and the mistakes."""
    if min_accuracy is not None and not 0 <= min_accuracy <= 1:
        raise LayerkeepError(
            f"--min-accuracy is a share from 0 to 1, as in 0.9 for 90%; got {min_accuracy:g}."
        )
    from layerkeep.apps.classifier.folder.manifest import ModelFolder
    from layerkeep.apps.classifier.folder.stored import load_classifier
    from layerkeep.apps.classifier.learning.evaluation import evaluate_on
    from layerkeep.apps.classifier.learning.user_data import DataReader
    from layerkeep.system.devices import choose_device

    if html:
        from layerkeep.reports import evidence_pages, writing

        writing.require_replaceable(html)
    with only_results_on_stdout():
        place, stored = choose_device(device), ModelFolder(folder)
        chosen = stored.version(version)
        reader = DataReader.of(input_column, label_column, label_separator, data_dir)
        examples = reader.for_model(stored.manifest, chosen).checks(data)
        model = load_classifier(stored.network(version)).to(place)
        with counting("Evaluating", examples.count) as progress:
            found = evaluate_on(model, stored, chosen, examples, progress, reject)
    has_passed = min_accuracy is None or found.reaches(min_accuracy)
    if as_json:
        document = found.model_dump(exclude={"mistakes": {"__all__": {"row"}}})
        print_json(document | {"min_accuracy": min_accuracy, "passed": has_passed})
    else:
        _print_scores(found, is_text=examples.kind == "text")
    unknown = failure = []
    if found.unknown_classes and not reject:
        unknown = [
            f"The model does not know these classes, whose samples count as mistakes: "
            f"{listing(found.unknown_classes)}. Check their spelling, or teach them with `layerkeep learn`."
        ]
        print_warning(unknown[0])
    if not has_passed:
        failure = [f"The accuracy of {found.unseen_accuracy:.2%} is below the minimum of {min_accuracy:.2%}."]
    if html:
        page = evidence_pages.evaluation_page(found, f"{folder} on {data}", failure + unknown, examples)
        writing.write_page(page, html)
    if failure:
        print_note(failure[0], "red")
        raise typer.Exit(1)


def _print_scores(found: "Evaluation", is_text: bool) -> None:
    print_table(
        ("class", "taught by version", "samples", "precision (%)", "recall (%)"),
        (
            (
                name,
                each.version or "unknown",
                each.samples,
                percent(found.precision[name]),
                percent(each.accuracy),
            )
            for name, each in found.by_class.items()
        ),
        names=["class"],
    )
    print_table(
        ("classes taught by version", "data", "samples", "accuracy (%)"),
        ((score.version, score.data, score.samples, percent(score.accuracy)) for score in found.by_update),
        names=["data"],
    )
    if found.confused:
        pairs = ((pair.label, pair.predicted, pair.samples) for pair in found.confused[:ROWS_SHOWN])
        print_table(("class", "mistaken for", "samples"), pairs, names=["class", "mistaken for"])
    if found.mistakes:
        headings = ("label", "answer", "the surest mistakes")
        rows = (
            (
                ", ".join(each.labels),
                ", ".join(each.predicted) or None,
                shortened(each.input) if is_text else each.input,
            )
            for each in found.mistakes[:ROWS_SHOWN]
        )
        print_table(headings, rows, names=headings)
    if len(found.mistakes) > ROWS_SHOWN:
        print_line(f"--html and --json list all {len(found.mistakes)} mistakes.")
    for line in found.verdict:
        print_line(line)
