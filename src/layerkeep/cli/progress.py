"""Progress bars on a terminal, and plain lines in a log."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress as bars

from layerkeep.cli.output import stderr

ShowProgress = Callable[[str, int, int, str], None]


@contextlib.contextmanager
def progress_bars() -> Iterator[ShowProgress]:
    """Yield `show(label, done, total, note)`. Each label gets its own bar."""
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        bars.TextColumn("{task.fields[note]}", markup=False),
        console=stderr,
        disable=not stderr.is_terminal,
        refresh_per_second=4,
    )
    shown: dict[str, bars.TaskID] = {}

    def show(label: str, done: int, total: int, note: str) -> None:
        if label not in shown:
            shown[label] = display.add_task(label, total=total, note=note)
        display.update(shown[label], completed=done, note=note)
        if display.disable and done == total:
            stderr.print(f"{label}: {note}")

    with contextlib.nullcontext() if display.disable else display:
        yield show
