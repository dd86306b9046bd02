"""`layerkeep compare`"""

from typing import TYPE_CHECKING, Annotated

import typer

from layerkeep.cli.notices import counting, only_results_on_stdout
from layerkeep.cli.options import (
    DataDir,
    Device,
    Folder,
    Html,
    InputColumn,
    JsonFlag,
    LabelColumn,
    LabelSeparator,
)
from layerkeep.cli.output import ROWS_SHOWN, percent, print_json, print_line, print_table, shortened

if TYPE_CHECKING:
    from layerkeep.apps.classifier.learning.comparison import VersionComparison


def compare(
    folder: Folder,
    data: Annotated[str, typer.Argument(metavar="DATA", help="Inputs, best with their labels.")],
    versions: Annotated[
        list[int] | None,
        typer.Argument(metavar="[VERSION VERSION]", help="Default: the current one and its predecessor."),
    ] = None,
    html: Html = None,
    input_column: InputColumn = None,
    label_column: LabelColumn = None,
    label_separator: LabelSeparator = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Show the inputs that two versions of the model in DIR answer differently."""
    from layerkeep.apps.classifier.folder.manifest import ModelFolder
    from layerkeep.apps.classifier.folder.stored import load_classifier
    from layerkeep.apps.classifier.learning.comparison import chosen_versions, compare_versions
    from layerkeep.apps.classifier.learning.user_data import DataReader
    from layerkeep.system.devices import choose_device

    if html:
        from layerkeep.reports import evidence_pages, writing

        writing.require_replaceable(html)
    with only_results_on_stdout():
        place, stored = choose_device(device), ModelFolder(folder)
        pair = chosen_versions(stored, versions or [])
        first, second = (load_classifier(stored.network(each.number)).to(place) for each in pair)
        reader = DataReader.of(input_column, label_column, label_separator, data_dir)
        later = max(pair, key=lambda each: each.number)
        examples = reader.for_model(stored.manifest, later).checks_or_inputs(data, first.kind)
        with counting("Comparing", examples.count) as progress:
            found = compare_versions(stored.manifest, pair, (first, second), examples, progress)
    if as_json:
        print_json(found.model_dump(exclude={"changed": {"__all__": {"row"}}}))
    else:
        _print_changes(found, is_text=examples.kind == "text")
    if html:
        writing.write_page(evidence_pages.comparison_page(found, f"{folder} on {data}", examples), html)


def _print_changes(found: "VersionComparison", is_text: bool) -> None:
    first, second = (f"version {number}" for number in found.versions)
    moved = [(name, each) for name, each in found.by_class.items() if each.before != each.after]
    if moved:
        moved.sort(key=lambda item: item[1].after - item[1].before)
        rows = ((name, each.samples, percent(each.before), percent(each.after)) for name, each in moved)
        print_table(("class", "samples", f"{first} (%)", f"{second} (%)"), rows, names=["class"])
    if found.changed:
        headings = ("effect", "label", first, second, "input")
        changes = (
            (
                each.effect,
                *(", ".join(names) if names else None for names in (each.labels, each.before, each.after)),
                shortened(each.input) if is_text else each.input,
            )[0 if found.accuracy else 2 :]
            for each in found.changed[:ROWS_SHOWN]
        )
        print_table(headings[0 if found.accuracy else 2 :], changes, names=headings)
    if len(found.changed) > ROWS_SHOWN:
        print_line(f"These are the first {ROWS_SHOWN}. --html and --json give all.")
    for line in found.verdict:
        print_line(line)
