"""`layerkeep repair`"""

from typing import Annotated, Any

import typer

import layerkeep as lk
from layerkeep.cli.checkpoint_options import Base, BaseWeights, Likelihood, MaxLength, Old, Out, Seed, Tuned
from layerkeep.cli.notices import only_results_on_stdout, stderr
from layerkeep.cli.options import DataDir, Device, InputColumn, JsonFlag
from layerkeep.cli.output import print_json, print_line, stdout
from layerkeep.cli.placement_options import DeviceMap, In4Bits, MaxMemory


def repair(
    base: Base,
    tuned: Tuned,
    new: Annotated[str, typer.Option(metavar="DATA", help="Inputs of the task that TUNED learned.")],
    out: Out,
    old: Old = None,
    budget: Annotated[
        float | None,
        typer.Option(metavar="NATS", help="Keep as much as this drift allows."),
    ] = None,
    strength: Annotated[float | None, typer.Option(help="Weigh the old inputs by this instead.")] = None,
    steps: Annotated[int | None, typer.Option(help="Of the distillation; 0 turns it off.")] = None,
    samples: Annotated[int | None, typer.Option(help="How many to draw of each kind of input.")] = None,
    seed: Seed = 0,
    weights: BaseWeights = None,
    input_column: InputColumn = None,
    max_length: MaxLength = None,
    likelihood: Likelihood = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    load_in_4bit: In4Bits = False,
    device_map: DeviceMap = None,
    max_memory: MaxMemory = None,
    as_json: JsonFlag = False,
) -> None:
    """Take back what a fine-tuning broke, and keep what it learned."""
    from layerkeep.models import checkpoint_data, checkpoint_writing, checkpoints
    from layerkeep.models.placement import Placement
    from layerkeep.system.devices import choose_device

    checkpoint_writing.require_free(out, filter(None, (base, tuned, new, old)))
    place, fronts = choose_device(device), []  # type: ignore[var-annotated]
    placement = Placement(load_in_4bit, device_map, max_memory)
    with only_results_on_stdout():
        kind = checkpoints.kind_of_tuning(base, tuned)
        names = [new] if old is None else [new, old]
        new_data, *old_data = checkpoint_data.read_data(names, kind, data_dir, input_column)
        before, (after,) = checkpoints.open_checkpoints(
            base, [tuned], kind, new_data, place, weights, placement=placement
        )
        options: dict[str, Any] = {"budget": budget, "strength": strength, "steps": steps, "samples": samples}
        with stderr.status("Repairing"):
            repaired = lk.repair(
                before.model,
                after.model,
                new=checkpoint_data.batches_for(after, new_data, max_length),
                old=checkpoint_data.batches_for(before, old_data[0], max_length) if old_data else None,
                tokenizer=before.processor,
                seed=seed,
                likelihood=likelihood,
                report=fronts.append,
                in_place=True,
                **options,
            )
        checkpoint_writing.write_checkpoint(repaired, after, out)
    if as_json:
        print_json(fronts[0].to_dict() | {"out": str(out)})
    else:
        stdout.print(str(fronts[0]), soft_wrap=True)
        print_line(f"Saved it in {out}.")
