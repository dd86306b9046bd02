"""`layerkeep merge`"""

from dataclasses import replace
from typing import Annotated

import typer

import layerkeep as lk
from layerkeep.cli.checkpoint_options import Base, BaseWeights, Likelihood, MaxLength, Out, Seed
from layerkeep.cli.notices import only_results_on_stdout, stderr
from layerkeep.cli.options import DataDir, Device, InputColumn, JsonFlag
from layerkeep.cli.output import print_json, print_line, stdout
from layerkeep.cli.placement_options import DeviceMap, In4Bits, MaxMemory
from layerkeep.system.errors import LayerkeepError


def merge(
    base: Base,
    tuned: Annotated[
        list[str], typer.Argument(metavar="TUNED...", help="Two or more models or adapters tuned from BASE.")
    ],
    data: Annotated[
        list[str], typer.Option(metavar="DATA...", help="The inputs of each, in the same order.")
    ],
    out: Out,
    samples: Annotated[int, typer.Option(help="How many of each task to fit on.")] = 256,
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
    """Join several fine-tunings of one base into one model."""
    from layerkeep.kinds.classifier import class_names
    from layerkeep.models import checkpoint_data, checkpoint_writing, checkpoints
    from layerkeep.models.placement import Placement
    from layerkeep.repairing.merged_settings import merged_processor
    from layerkeep.system.devices import choose_device

    if len(tuned) < 2 or len(data) != len(tuned):
        raise LayerkeepError(
            f"A merge takes two or more tunings and the data of each; got {len(tuned)} and {len(data)}. "
            "Write: layerkeep merge BASE A B --data DATA_A DATA_B --out DIR"
        )
    checkpoint_writing.require_free(out, (base, *tuned, *data))
    place, reports = choose_device(device), []  # type: ignore[var-annotated]
    placement = Placement(load_in_4bit, device_map, max_memory)
    with only_results_on_stdout():
        kind = checkpoints.kind_of_tuning(base, tuned[0])
        read = checkpoint_data.read_data(data, kind, data_dir, input_column)
        start, tunings = checkpoints.open_checkpoints(
            base, tuned, kind, read[0], place, weights, needs_head=False, placement=placement, in_files=True
        )
        checkpoints.require_one_vocabulary(tunings)
        processor = merged_processor(start.processor, [tuning.processor for tuning in tunings])
        pairs = [
            (tuning.model, checkpoint_data.batches_for(tuning, own, max_length))
            for tuning, own in zip(tunings, read, strict=True)
        ]
        with stderr.status("Merging"):
            merged = lk.merge(
                start.model,
                pairs,
                samples=samples,
                seed=seed,
                likelihood=likelihood,
                report=reports.append,
                in_place=True,
            )
        checkpoint_writing.write_checkpoint(merged, replace(tunings[0], processor=processor), out)
    if as_json:
        print_json({"out": str(out), "tunings": tuned, "classes": class_names(merged)} | reports[0].to_dict())
    else:
        stdout.print(str(reports[0]), soft_wrap=True)
        print_line(f"Merged {len(tuned)} tunings into {out}.")
