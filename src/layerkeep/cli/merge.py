"""`layerkeep merge`"""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import layerkeep as lk
from layerkeep.cli.checkpoint_options import Base, BaseWeights, MaxLength, Out, Seed
from layerkeep.cli.notices import only_results_on_stdout, stderr
from layerkeep.cli.options import DataDir, Device, InputColumn, JsonFlag
from layerkeep.cli.output import print_json, print_line
from layerkeep.system.errors import LayerkeepError


class ListAfterData(TyperCommand):
    """Reads `--data A B` as `--data A --data B`, since an option otherwise takes one value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        for word in args:
            if word.startswith("--data="):
                spread += word.split("=", 1)
                continue
            is_further_value = spread[-2:-1] == ["--data"] and not word.startswith("-")
            spread += ["--data", word] if is_further_value else [word]
        return super().parse_args(ctx, spread)


def merge(
    base: Base,
    tuned: Annotated[
        list[str], typer.Argument(metavar="TUNED...", help="Two or more models or adapters tuned from BASE.")
    ],
    data: Annotated[
        list[str], typer.Option(metavar="DATA...", help="The inputs of each, in the same order.")
    ],
    out: Out,
    samples: Annotated[int, typer.Option(help="How many to draw of each task.")] = 256,
    seed: Seed = 0,
    weights: BaseWeights = None,
    input_column: InputColumn = None,
    max_length: MaxLength = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Join several fine-tunings of one base into one model."""
    from layerkeep.kinds.classifier import class_names
    from layerkeep.models import checkpoint_data, checkpoint_writing, checkpoints
    from layerkeep.system.devices import choose_device

    if len(tuned) < 2 or len(data) != len(tuned):
        raise LayerkeepError(
            f"A merge takes two or more tunings and the data of each; got {len(tuned)} and {len(data)}. "
            "Write: layerkeep merge BASE A B --data DATA_A DATA_B --out DIR"
        )
    checkpoint_writing.require_free(out, (base, *tuned, *data))
    place = choose_device(device)
    with only_results_on_stdout():
        kind = checkpoints.kind_of_tuning(base, tuned[0])
        read = checkpoint_data.read_data(data, kind, data_dir, input_column)
        start, tunings = checkpoints.open_checkpoints(
            base, tuned, kind, read[0], place, weights, needs_head=False
        )
        checkpoints.require_one_vocabulary(tunings)
        pairs = [
            (tuning.model, checkpoint_data.batches_for(tuning, own, max_length))
            for tuning, own in zip(tunings, read, strict=True)
        ]
        with stderr.status("Merging"):
            merged = lk.merge(start.model, pairs, samples=samples, seed=seed)
        checkpoint_writing.write_checkpoint(merged, tunings[0], out)
    if as_json:
        print_json({"out": str(out), "tunings": tuned, "classes": class_names(merged)})
    else:
        print_line(f"Merged {len(tuned)} tunings into {out}.")
