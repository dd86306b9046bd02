"""`layerkeep sweep`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from layerkeep.cli.notices import print_note, print_warning
from layerkeep.cli.options import DataDir, Device, JsonFlag, Overrides, TensorBoard, parse_overrides
from layerkeep.cli.output import print_json, print_line, print_table
from layerkeep.system.errors import LayerkeepError

if TYPE_CHECKING:
    from layerkeep.apps.research.sweeps.summary import Summary
    from layerkeep.apps.research.sweeps.work import Work


def sweep(
    recipe_path: Annotated[Path, typer.Argument(metavar="RECIPE.toml", help="A recipe with a sweep table.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: runs/RECIPE.")] = None,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count the work, and do none.")] = False,
    reuse: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="Take equal runs from this sweep folder. May be repeated."),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Local processes. Default: one a GPU or core.")
    ] = None,
    threads: Annotated[int, typer.Option(min=1, metavar="N", help="CPU threads for each run.")] = 1,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on the Dask cluster of this scheduler.")
    ] = None,
    data_dir: DataDir = None,
    device: Device = "auto",
    tensorboard: TensorBoard = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a grid of settings over seeds, and compare its arms. Repeat the command to resume."""
    from layerkeep.apps.research.runs.board import require_tensorboard
    from layerkeep.apps.research.sweeps.folder import SweepFolder
    from layerkeep.apps.research.sweeps.jobs import Conditions
    from layerkeep.apps.research.sweeps.runner import run_sweep
    from layerkeep.apps.research.sweeps.search import search
    from layerkeep.apps.research.sweeps.summary import Summary
    from layerkeep.apps.research.sweeps.sweep_file import load_plan
    from layerkeep.apps.research.sweeps.work import work_left

    if jobs and scheduler:
        raise LayerkeepError("--jobs counts local processes, and a cluster has its own workers. Remove it.")
    if tensorboard:
        require_tensorboard()
    plan = load_plan(recipe_path, parse_overrides(overrides))
    folder = SweepFolder(out or Path("runs") / plan.name)
    others = [SweepFolder(path) for path in reuse or []]
    if dry_run:
        _count(work_left(plan, folder, others), folder.path, as_json)
        return
    conditions = Conditions(str(data_dir) if data_dir else None, device, threads)
    records = run_sweep(
        plan, folder, conditions, others=others, processes=jobs, scheduler=scheduler, tensorboard=tensorboard
    )
    summary = Summary(search(plan, records.get).plan, records)
    if not summary.counts["finished"]:
        raise LayerkeepError(f"No run finished: {summary.tally}. {next(iter(records.values())).message}")
    _conclude(summary, folder.path, as_json)


def _count(work: "Work", folder: Path, as_json: bool) -> None:
    plan = work.plan
    known = [each.seconds for each in work.done.values() if each.history]
    seconds = len(work.runs) * sum(known) / len(known) if known else None
    if as_json:
        counts = {"setting_count": len(plan.settings), "seeds": plan.seeds, "run_count": len(plan.recipes)}
        left = {"runs_to_train": len(work.runs), "first_tasks_to_train": len(work.first_tasks)}
        if plan.is_adaptive:
            left |= {"runs_dropped": len(plan.dropped_runs), "runs_undecided": work.undecided}
            left |= {"may_widen": work.may_widen}
        print_json(counts | left | {"estimated_seconds": seconds, "folder": str(folder)})
        return
    print_line(work.described())
    if seconds:
        minutes = f"{'at least ' * bool(work.awaited)}{seconds / 60:.0f} minutes"
        print_line(f"At the pace of the finished runs, one process would need {minutes}.")


def _conclude(summary: "Summary", folder: Path, as_json: bool) -> None:
    from layerkeep.reports.sweep_page import brief_table, sweep_page
    from layerkeep.reports.writing import write_report

    try:
        page = str(write_report(sweep_page(summary), folder)[0])
    except LayerkeepError as error:
        page = None
        print_warning(error)
    if as_json:
        print_json(summary.document() | {"folder": str(folder), "report": page})
    else:
        table = brief_table(summary)
        print_table(table.headings, table.shown_rows, names=table.text_headings)
        for line in summary.verdict:
            print_line(line)
    for warning in summary.warnings:
        print_warning(warning)
    print_note(f"Runs: {summary.tally}.")
    if page:
        print_note(f"The report is {page}.")
