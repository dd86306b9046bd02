"""`layerkeep audit`"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import layerkeep as lk
from layerkeep.cli.checkpoint_options import Base, BaseWeights, Likelihood, MaxLength, Old, Seed, Tuned
from layerkeep.cli.notices import only_results_on_stdout, print_note
from layerkeep.cli.options import DataDir, Device, InputColumn, JsonFlag, LabelColumn
from layerkeep.cli.output import print_json, stdout
from layerkeep.cli.placement_options import DeviceMap, In4Bits, MaxMemory
from layerkeep.system.checks import checked_number

if TYPE_CHECKING:
    from layerkeep.data.examples import Examples


def audit(
    base: Base,
    tuned: Tuned,
    old: Old = None,
    new: Annotated[
        str | None, typer.Option(metavar="DATA", help="The new task's inputs, to add some near them.")
    ] = None,
    checks: Annotated[bool, typer.Option(help="Have a language model answer the built-in checks.")] = True,
    tasks: Annotated[
        list[str] | None, typer.Option(metavar="NAME...", help="Benchmarks of lm-evaluation-harness.")
    ] = None,
    task_samples: Annotated[int | None, typer.Option(help="Questions of each task. Default: all.")] = None,
    max_lost: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Exit with status 1 if more right answers are lost, as in 0.05."),
    ] = None,
    max_drift: Annotated[
        float | None, typer.Option(metavar="NATS", help="Exit with status 1 if the drift is larger.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")] = None,
    layers: Annotated[str, typer.Option(metavar="NAME", help="module, block or stage.")] = "block",
    eigenvalues: Annotated[
        bool, typer.Option("--eigenvalues", help="Also each layer's top Hessian eigenvalue.")
    ] = False,
    samples: Annotated[
        int | None, typer.Option(help="Default: 64 passages, 512 prompts, or 1,000 other samples.")
    ] = None,
    seed: Seed = 0,
    weights: BaseWeights = None,
    input_column: InputColumn = None,
    label_column: LabelColumn = None,
    max_length: MaxLength = None,
    likelihood: Likelihood = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    load_in_4bit: In4Bits = False,
    device_map: DeviceMap = None,
    max_memory: MaxMemory = None,
    as_json: JsonFlag = False,
) -> None:
    """Find which abilities and answers a fine-tuning lost, and in which layers."""
    from layerkeep.assessing.audit_files import AuditFiles, widen_if_slow
    from layerkeep.models import checkpoints
    from layerkeep.models.placement import Placement
    from layerkeep.reports import writing
    from layerkeep.reports.audit_page import audit_page, thumbnail
    from layerkeep.system.devices import choose_device
    from layerkeep.system.progress import showing_progress

    if max_drift is not None:
        checked_number("--max-drift", max_drift)
    if max_lost is not None:
        checked_number("--max-lost", max_lost, below=1)
    if html:
        writing.require_replaceable(html)
    place, placement = choose_device(device), Placement(load_in_4bit, device_map, max_memory)
    with only_results_on_stdout(), showing_progress(True):
        kind = checkpoints.kind_of_tuning(base, tuned)
        files = AuditFiles.read(kind, old, new, data_dir, input_column, label_column)
        before, (after,) = checkpoints.open_checkpoints(
            base, [tuned], kind, files.any, place, weights, placement=placement
        )
        if not placement.has_placed(before.model):
            widen_if_slow(before.model, after.model)
        found = lk.audit(
            before.model,
            after.model,
            **files.arguments(before, max_length),
            checks=checks,
            tasks=[name for names in tasks or () for name in names.split(",") if name],
            task_samples=task_samples,
            samples=samples,
            layers=layers,
            eigenvalues=eigenvalues,
            seed=seed,
            likelihood=likelihood,
        )

    images = {}
    if examples := files.examples:
        found = _with_names(found, examples)
        if html and examples.kind == "image":
            images = {each.index: thumbnail(examples.read(each.index)) for each in found.changes}
    failures = [] if max_lost is None else found.losses_over(max_lost)
    if max_drift is not None and found.drift > max_drift:
        failures.append(f"The drift of {found.drift:.3g} nats is above the limit of {max_drift:g}.")
    if as_json:
        print_json(found.to_dict() | {"max_lost": max_lost, "max_drift": max_drift, "passed": not failures})
    else:
        stdout.print(str(found), soft_wrap=True)
    if html:
        writing.write_page(audit_page(found, f"{tuned} against {base}", failures, images), html)
    if failures:
        print_note("\n".join(failures), "red")
        raise typer.Exit(1)


def _with_names(found: "lk.Audit", examples: "Examples") -> "lk.Audit":
    """Each input as its text, or as its place in the user's files."""
    name = examples.read if examples.kind == "text" else examples.place
    return replace(
        found,
        changes=[replace(each, input=name(each.index)) for each in found.changes],
        examples=[
            each if each.index is None else replace(each, prompt=name(each.index)) for each in found.examples
        ],
    )
