"""What is left to do in a sweep. Finding that out only reads."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from layerkeep.apps.research.sweeps.folder import SweepFolder
from layerkeep.apps.research.sweeps.jobs import Job, Outcome, Record, first_task_of
from layerkeep.apps.research.sweeps.plan import Plan
from layerkeep.apps.research.sweeps.search import search
from layerkeep.apps.research.sweeps.sweep_file import run_name
from layerkeep.system.errors import warn


@dataclass(frozen=True)
class Work:
    plan: Plan
    """As far as the records decide it."""
    done: dict[str, Record]
    reused: dict[str, Record]
    """Those of `done` that only another folder has."""
    first_tasks: list[Job]
    runs: list[Job]
    awaited: list[set[str]]
    """Once all runs of one of these sets have ended, there may be more work."""

    @property
    def undecided(self) -> int:
        """The number of runs that `drop` may still spare."""
        return len(self.plan.recipes) - len(self.plan.dropped_runs) - len(self.done) - len(self.runs)

    @property
    def may_widen(self) -> bool:
        return bool(self.plan.widen and self.awaited)

    def described(self) -> str:
        plan = self.plan
        parts = [f"{len(self.done)} done", f"{len(self.runs)} to train"]
        if plan.drop is not None:
            parts += [f"{len(plan.dropped_runs)} dropped", f"{self.undecided} that depend on results to come"]
        return (
            f"Settings: {len(plan.settings)}. Seeds: {len(plan.seeds)}. Runs: {len(plan.recipes)}, of which "
            f"{', '.join(parts[:-1])} and {parts[-1]}. Shared first tasks to train: {len(self.first_tasks)}."
        ) + " Widening may add settings." * self.may_widen


class Ledger:
    """What is known of a sweep's runs: from its own folder, from other folders, and from this call."""

    def __init__(self, start: Plan, folder: SweepFolder, others: Sequence[SweepFolder]) -> None:
        for other in others:
            other.plan()  # refuses what is no sweep, or of a newer format
        if folder.exists:
            _warn_of_another_sweep(start, folder)
        self._start, self._folder, self._others = start, folder, others
        self._records: dict[str, Record] = {}
        self._foreign: set[str] = set()

    def save(self, job: Job, outcome: Outcome) -> None:
        self._folder.save(job, outcome)
        if not job.only_first:
            self._records[job.name] = outcome.record
            self._foreign.discard(job.name)

    def can_decide(self, work: Work) -> bool:
        return any(runs <= self._records.keys() for runs in work.awaited)

    def work(self, under_way: Collection[str] = ()) -> Work:
        """Its jobs leave out the runs that are `under_way`."""
        found = search(self._start, self._record)
        done = {name: record for name in found.wanted if (record := self._record(name))}
        reused = {name: record for name, record in done.items() if name in self._foreign}
        left = [name for name in found.wanted if name not in done and name not in under_way]
        jobs = _jobs(left, found.plan, [self._folder, *self._others])
        return Work(found.plan, done, reused, *jobs, found.awaited)

    def _record(self, name: str) -> Record | None:
        if name not in self._records:
            for folder in (self._folder, *reversed(self._others)):
                if record := _settled(folder, name):
                    self._records[name] = record
                    if folder is not self._folder:
                        self._foreign.add(name)
                    break
        return self._records.get(name)


def work_left(plan: Plan, folder: SweepFolder, others: Sequence[SweepFolder] = ()) -> Work:
    return Ledger(plan, folder, others).work()


def stored_first_task(folders: Sequence[SweepFolder], name: str) -> Outcome | None:
    return next(filter(None, (folder.first_task(name) for folder in folders)), None)


def _jobs(names: list[str], plan: Plan, folders: Sequence[SweepFolder]) -> tuple[list[Job], list[Job]]:
    """The first tasks that several runs await, and the runs."""
    # An adaptive sweep asks for its runs a few at a time, so a first task is also kept for those to come.
    sharers = plan.recipes if plan.is_adaptive and names else names
    beginnings = {name: first for name in sharers if (first := first_task_of(plan.recipes[name]))}
    every_start = {name: run_name(first) for name, first in beginnings.items()}
    counts = Counter(every_start.values())
    # Other arms tend to add the same value later.
    added = {name for setting in plan.settings if setting.added for name in setting.runs}
    starts = {name: every_start[name] for name in names if name in every_start}
    stored = {start for start in set(starts.values()) if stored_first_task(folders, start) is not None}
    to_train = {
        start: Job(start, beginnings[name], only_first=True)
        for name, start in starts.items()
        if (counts[start] > 1 or name in added) and start not in stored
    }
    shared = {name: start for name, start in starts.items() if start in stored or start in to_train}
    return list(to_train.values()), [Job(name, plan.recipes[name], start=shared.get(name)) for name in names]


def _settled(folder: SweepFolder, name: str) -> Record | None:
    """A failed run is tried again, but a diverged one would only diverge again."""
    record = folder.record(name)
    return record if record and record.status != "failed" else None


def _warn_of_another_sweep(plan: Plan, folder: SweepFolder) -> None:
    stored = folder.plan().recipes
    if not stored.keys() & plan.recipes.keys() and any(_settled(folder, name) for name in stored):
        warn(
            f"{folder.path} holds a sweep that shares no run with this one, whose report takes its place. "
            "Its runs are kept: repeat its own command to get its report back."
        )
