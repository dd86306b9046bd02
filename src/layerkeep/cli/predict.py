"""`layerkeep predict`"""

import csv
import io
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.cells import cell_len, set_cell_size

from layerkeep.cli.notices import counting, only_results_on_stdout
from layerkeep.cli.options import Device, Folder, InputColumn, JsonFlag, Reject, VersionNumber
from layerkeep.cli.output import shortened
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.user_text import printable, spreadsheet_cell

if TYPE_CHECKING:
    from layerkeep.apps.classifier.learning.answers import Answer

_Rows = Iterable[tuple[str, "Answer"]]


def predict(
    folder: Folder,
    source: Annotated[str, typer.Argument(metavar="INPUT", help="A file, a folder, a table, or a text.")],
    top: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="Also give the K likeliest classes.")
    ] = None,
    reject: Reject = None,
    version: VersionNumber = None,
    input_column: InputColumn = None,
    device: Device = "auto",
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, safe to open in a spreadsheet.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Give the likeliest class of each input."""
    from layerkeep.apps.classifier.folder.manifest import ModelFolder
    from layerkeep.apps.classifier.folder.stored import load_classifier
    from layerkeep.apps.classifier.learning.answers import answers_for, described
    from layerkeep.apps.classifier.learning.user_data import DataReader
    from layerkeep.system.devices import choose_device

    if as_csv and as_json:
        raise LayerkeepError("--csv and --json exclude each other. Give one of them.")
    with only_results_on_stdout():
        place, stored = choose_device(device), ModelFolder(folder)
        model = load_classifier(stored.network(version)).to(place)
        reader = DataReader.of(input_column, None, None, None).for_model(
            stored.manifest, stored.version(version)
        )
        examples = reader.inputs(source, model.kind, keep_others=as_csv)
        # All inputs are classified first, so that a bad one cannot cut the output short.
        with counting("Predicting", examples.count) as progress:
            answers = answers_for(model, examples, progress, top or 1, reject)
    rows = ((described(examples, row), answer) for row, answer in enumerate(answers))
    ranks = len(answers[0].top) if top else 0
    if as_json:
        _print_json(rows, stored.version(version).number, ranks, several=model.head.members is not None)
    elif as_csv:
        _print_csv(rows, ranks, examples.other_cells or [{}] * examples.count)
    else:
        names = {name for answer in answers for name in (_shown(answer), *dict(answer.top[:ranks]))}
        _print_table(rows, names, ranks, shorten=model.kind == "text")


def _print_json(rows: _Rows, version: int, ranks: int, several: bool) -> None:
    """Row by row, as the inputs may be many."""
    print(f'{{"version": {version}, "predictions": [', end="")
    for index, (given, answer) in enumerate(rows):
        best = answer.classes[0] if answer.classes else None
        fields: dict[str, Any] = {"input": given, "class": best, "probability": answer.probability}
        if several:
            fields["classes"] = answer.classes
        if ranks:
            fields["top"] = [{"class": name, "probability": share} for name, share in answer.top]
        print(f"{',' if index else ''}\n  {json.dumps(fields)}", end="")
    print("\n]}")


def _print_csv(rows: _Rows, ranks: int, others: Sequence[Mapping[str, str]]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    own = ["input", "class", "probability"]
    own += [f"{kind}_{rank}" for rank in range(1, ranks + 1) for kind in ("class", "probability")]
    columns = dict.fromkeys(name for cells in others for name in cells)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    headings = dict.fromkeys(own)
    for name in columns:
        heading = name
        while heading in headings or (heading != name and heading in columns):
            heading += " (given)"
        headings[heading] = None
    writer.writerow(map(spreadsheet_cell, headings))
    for (given, answer), cells in zip(rows, others, strict=True):
        ranked = [cell for pair in answer.top[:ranks] for cell in pair]
        row = [
            given,
            "; ".join(answer.classes),
            answer.probability,
            *ranked,
            *(cells.get(n, "") for n in columns),
        ]
        writer.writerow(spreadsheet_cell(cell) if isinstance(cell, str) else cell for cell in row)


def _shown(answer: "Answer") -> str:
    return "; ".join(answer.classes) or "(none of these)"


def _print_table(rows: _Rows, names: Iterable[str], ranks: int, shorten: bool) -> None:
    """Row by row: rich lays out a whole table first, which takes minutes for many inputs."""
    width = max(cell_len(printable(name)) for name in ("class", *names))

    def line(name: str, probability: float) -> str:
        return f"{set_cell_size(printable(name), width)}  {probability:11.3f}"

    print(f"{'class':<{width}}  probability  input")
    for given, answer in rows:
        print(
            f"{line(_shown(answer), answer.probability)}  {printable(shortened(given) if shorten else given)}"
        )
        for name, probability in answer.top[len(answer.classes) == 1 : ranks]:
            print(line(name, probability))
