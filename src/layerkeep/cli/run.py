"""`layerkeep run`"""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from layerkeep.cli.notices import print_note, progress_bars
from layerkeep.cli.options import DataDir, Device, JsonFlag, Overrides, TensorBoard, parse_overrides
from layerkeep.cli.output import percent, print_json, print_table, stdout

if TYPE_CHECKING:
    from layerkeep.apps.research.runs.results import Results


def run(
    recipe_path: Annotated[Path, typer.Argument(metavar="RECIPE.toml", help="The recipe to run.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder. Default: one for this recipe under runs/."),
    ] = None,
    overrides: Overrides = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    workers: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Loader processes. Default: up to 8 with CUDA, else none."),
    ] = None,
    tensorboard: TensorBoard = False,
    as_json: JsonFlag = False,
) -> None:
    """Learn one task sequence. Repeat the command to resume a run that was stopped."""
    from layerkeep.apps.research.runs.recipe_file import fingerprint, load_recipe
    from layerkeep.apps.research.runs.runner import launched_group, run_recipe
    from layerkeep.system.distributed import Ranks

    recipe = load_recipe(recipe_path, parse_overrides(overrides))
    # The same recipe finds its folder again, and a changed one gets a new folder.
    folder = out or Path("runs") / f"{recipe_path.stem}-{fingerprint(recipe)[:8]}"
    start = partial(
        run_recipe, recipe, out=folder, data_dir=data_dir, workers=workers, tensorboard=tensorboard
    )
    with launched_group(device) as own_device:
        if Ranks.current().rank > 0:
            start(device=own_device)
            return
        with progress_bars() as show:
            results = start(
                device=own_device,
                progress=lambda now: show(f"Task {now.task} of {now.tasks}", now.step, now.steps, now.note),
            )
    if as_json:
        print_json(results.document() | {"folder": str(folder)})
    else:
        _print_results(results)
    print_note(f"The run took {results.seconds.total:.0f} s and is saved in {folder}.")


def _print_results(results: "Results") -> None:
    matrix = results.test.accuracy_matrix
    rows = [
        (task, *("" if value is None else percent(value) for value in row))
        for task, row in enumerate(matrix, 1)
        if any(value is not None for value in row)
    ]
    stdout.print("\nTest accuracy on each task (%)")
    print_table(("after task", *map(str, range(1, len(matrix) + 1))), rows)
    headings = ["metric (%)", "test"] + ["validation"] * bool(results.validation)
    metrics = [(name, *map(percent, values)) for name, values in results.by_metric().items()]
    print_table(headings, metrics, names=["metric (%)"])
