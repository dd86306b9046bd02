"""`layerkeep audit`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import layerkeep as lk
from layerkeep.cli.checkpoint_options import Base, BaseWeights, Likelihood, MaxLength, Old, Seed, Tuned
from layerkeep.cli.notices import only_results_on_stdout, print_note, stderr
from layerkeep.cli.options import DataDir, Device, InputColumn, JsonFlag, LabelColumn
from layerkeep.cli.output import print_json, stdout
from layerkeep.system.checks import checked_number
from layerkeep.system.errors import LayerkeepError


def audit(
    base: Base,
    tuned: Tuned,
    old: Old = None,
    max_drift: Annotated[
        float | None, typer.Option(metavar="NATS", help="Exit with status 1 if the drift is larger.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")] = None,
    layers: Annotated[str, typer.Option(metavar="NAME", help="module, block or stage.")] = "block",
    eigenvalues: Annotated[
        bool, typer.Option("--eigenvalues", help="Also each layer's top Hessian eigenvalue.")
    ] = False,
    samples: Annotated[int | None, typer.Option(help="Default: 64 passages, or 1,000 other samples.")] = None,
    seed: Seed = 0,
    weights: BaseWeights = None,
    input_column: InputColumn = None,
    label_column: LabelColumn = None,
    max_length: MaxLength = None,
    likelihood: Likelihood = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Measure what a fine-tuning made a model forget, and in which layers."""
    from layerkeep.data.examples import Examples
    from layerkeep.kinds.classifier import class_names
    from layerkeep.kinds.kind import NEEDS_OLD_INPUTS
    from layerkeep.models import checkpoint_data, checkpoints
    from layerkeep.reports import writing
    from layerkeep.reports.audit_page import audit_page, thumbnail
    from layerkeep.system.devices import choose_device

    if max_drift is not None:
        checked_number("--max-drift", max_drift)
    if html:
        writing.require_replaceable(html)
    place = choose_device(device)
    with only_results_on_stdout():
        kind = checkpoints.kind_of_tuning(base, tuned)
        if old is None and kind.needs_data:
            raise LayerkeepError(NEEDS_OLD_INPUTS)
        names = [] if old is None else [old]
        read = checkpoint_data.read_data(names, kind, data_dir, input_column, label_column, wants_labels=True)
        data = read[0] if read else None
        examples = data if isinstance(data, Examples) else None
        before, (after,) = checkpoints.open_checkpoints(base, [tuned], kind, data, place, weights)
        labels = (
            checkpoint_data.labels_for(before, examples, class_names(before.model), max_length)
            if examples and kind.reads_labels and not kind.content
            else None
        )
        options: dict[str, Any] = {"layers": layers, "eigenvalues": eigenvalues, "likelihood": likelihood}
        with stderr.status("Measuring"):
            found = lk.audit(
                before.model,
                after.model,
                None if data is None else checkpoint_data.batches_for(before, data, max_length, labels),
                tokenizer=None if examples and not kind.content else before.processor,
                samples=samples,
                seed=seed,
                **options,
            )

    images = {}
    if examples:
        name = examples.read if examples.kind == "text" else examples.place
        found = replace(found, changes=[replace(each, input=name(each.index)) for each in found.changes])
        if html and examples.kind == "image":
            images = {each.index: thumbnail(examples.read(each.index)) for each in found.changes}
    has_passed = max_drift is None or found.drift <= max_drift
    failure = (
        [] if has_passed else [f"The drift of {found.drift:.3g} nats is above the limit of {max_drift:g}."]
    )
    if as_json:
        print_json(found.to_dict() | {"max_drift": max_drift, "passed": has_passed})
    else:
        stdout.print(str(found), soft_wrap=True)
    if html:
        writing.write_page(audit_page(found, f"{tuned} against {base}", failure, images), html)
    if failure:
        print_note(failure[0], "red")
        raise typer.Exit(1)
