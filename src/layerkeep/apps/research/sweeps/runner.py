"""From a plan to the records of its runs."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from layerkeep.apps.research.runs.board import TASKS_LOGGED, Board
from layerkeep.apps.research.sweeps.dask_pool import DaskPool
from layerkeep.apps.research.sweeps.folder import SweepFolder
from layerkeep.apps.research.sweeps.jobs import Conditions, Job, Outcome, Record
from layerkeep.apps.research.sweeps.local_pool import LocalPool
from layerkeep.apps.research.sweeps.plan import Plan, by_arm, label, run_labels, varying_keys
from layerkeep.apps.research.sweeps.work import Ledger, Work, stored_first_task
from layerkeep.system.user_text import file_name, printable

_log = logging.getLogger(__name__)


def run_sweep(
    plan: Plan,
    folder: SweepFolder,
    conditions: Conditions,
    *,
    others: Sequence[SweepFolder] = (),
    processes: int | None = None,
    scheduler: str | None = None,
    tensorboard: bool = False,
    ended: Callable[[Job, Record], None] | None = None,
) -> dict[str, Record]:
    """Each record is saved as it comes, so a sweep that is killed loses only the runs under way.

    `plan` is the recipe's, and `search` gives what became of it.
    `ended` hears of each job in place of the log.
    """
    first_task = functools.partial(stored_first_task, [folder, *others])
    # Opened first, so that a wrong device or address leaves no folder behind.
    pool = (
        DaskPool(conditions, first_task, scheduler)
        if scheduler
        else LocalPool(conditions, first_task, processes)
    )
    with contextlib.closing(pool), folder.locked():
        ledger = Ledger(plan, folder, others)
        work = ledger.work()
        _log.info(work.described())
        log = SweepLog(work.plan, folder.path / "tensorboard" if tensorboard else None)
        queue = _Queue(pool, ledger, ended or log.ended)
        while True:
            folder.save_plan(work.plan)
            for name, record in work.reused.items():
                ledger.save(Job(name, work.plan.recipes[name]), Outcome(record))
            log.follow(work)
            queue.add(work)
            # Each arm goes on as soon as it can, so that none waits for another.
            while queue.runs and not ledger.can_decide(work):
                queue.take_next()
            if not work.awaited:
                return folder.records(work.plan)
            work = ledger.work(queue.runs)


class _Queue:
    """Hands jobs to the pool, and holds back each run until its shared first task has ended."""

    def __init__(
        self, pool: LocalPool | DaskPool, ledger: Ledger, ended: Callable[[Job, Record], None]
    ) -> None:
        self._pool, self._ledger, self._ended = pool, ledger, ended
        self._waiting: dict[str, list[Job]] = {}
        self.runs: set[str] = set()
        """Those that have yet to end."""

    def add(self, work: Work) -> None:
        for job in work.first_tasks:
            if job.name not in self._waiting:
                self._waiting[job.name] = []
                self._pool.submit(job)
        for run in work.runs:
            self.runs.add(run.name)
            if run.start in self._waiting:
                self._waiting[run.start].append(run)
            else:
                self._pool.submit(run)

    def take_next(self) -> None:
        job, outcome = self._pool.next_ended()
        self._end(job, outcome)
        record = outcome.record
        for run in self._waiting.pop(job.name) if job.only_first else []:
            if record.status == "finished":
                self._pool.submit(run)
            else:
                self._end(run, Outcome(Record(status=record.status, message=record.message)))

    def _end(self, job: Job, outcome: Outcome) -> None:
        self._ledger.save(job, outcome)
        if not job.only_first:
            self.runs.remove(job.name)
        self._ended(job, outcome.record)


class SweepLog:
    """A line for each job, which suits a terminal and a log of days alike.

    With `boards`, finished runs also go to TensorBoard: from their records, as workers share no disk.
    """

    def __init__(self, plan: Plan, boards: Path | None) -> None:
        self._plan, self._boards, self._labels = plan, boards, run_labels(plan)
        self._done = self._total = 0

    def follow(self, work: Work) -> None:
        """Take up the plan as it now stands."""
        before, plan = self._plan, work.plan
        self._plan, self._labels = plan, run_labels(plan)
        self._done, self._total = len(work.done), len(plan.recipes) - len(plan.dropped_runs)
        earlier = by_arm(before.settings)
        for place, settings in by_arm(plan.settings).items():
            for setting in settings[len(earlier[place]) :]:
                name = ", ".join(filter(None, (*place, label(setting.values, varying_keys(settings)))))
                _log.info(printable(f"Widening the grid: {name}"))
        for name, record in work.done.items():
            self._add_board(name, record)

    def ended(self, job: Job, record: Record) -> None:
        outcome = f"{record.status}. {record.message}" if record.message else record.status
        if job.only_first:
            _log.info(printable(f"A shared first task, seed {job.recipe.seed}: {outcome}"))
            return
        self._done += 1
        scores = record.history.results().validation if record.history else None
        if (value := getattr(scores, self._plan.metric, None)) is not None:
            outcome = f"{100 * value:.1f}% on validation data"
        _log.info(printable(f"[{self._done}/{self._total}] {self._labels[job.name]}: {outcome}"))
        self._add_board(job.name, record)

    def _add_board(self, name: str, record: Record) -> None:
        if self._boards and record.history and not any(self._boards.glob(f"*-{name[:8]}/{TASKS_LOGGED}")):
            place = self._boards / f"{file_name(self._labels[name])}-{name[:8]}"
            with contextlib.closing(Board(place)) as board:
                board.add_tasks(record.history)
