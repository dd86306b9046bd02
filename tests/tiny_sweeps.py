"""Sweeps on the embedded digits, and sweeps whose figures are given rather than trained."""

from collections import deque

from tiny_recipes import TINY_TOML

from layerkeep.apps.research.runs.results import Accuracies, History
from layerkeep.apps.research.sweeps.jobs import Record, work
from layerkeep.apps.research.sweeps.summary import Summary
from layerkeep.apps.research.sweeps.sweep_file import load_plan

EWC = """
[protection]
importance = "fisher"
samples = 32

[sweep]
seeds = [0, 1]

[sweep.arms.plain]
protection = ""

[sweep.arms.ewc]
protection.strength = [1, 100]
"""


def write_sweep(folder, tables=EWC, name="tiny"):
    path = folder / f"{name}.toml"
    path.write_text(TINY_TOML + tables, encoding="utf-8")
    return path


def plan_of(folder, tables=EWC, overrides=None):
    return load_plan(write_sweep(folder, tables), overrides)


def histories(records):
    return {name: record.history.model_dump(exclude={"seconds"}) for name, record in records.items()}


def record_of(validation, test, forgetting=0.0):
    """Two tasks with these average accuracies."""

    def accuracies(average):
        return Accuracies(sizes=[10, 10], rows=[[average + forgetting, None], [average, average]])

    return Record(
        status="finished", history=History(test=accuracies(test), validation=accuracies(validation))
    )


def summary_of(plan, figures):
    """`figures(recipe)` gives the arguments of `record_of`, a record, or None for a run yet to come."""
    found = {name: figures(recipe) for name, recipe in plan.recipes.items()}
    records = {
        name: each if isinstance(each, Record) else record_of(*each) for name, each in found.items() if each
    }
    return Summary(plan, records)


class PoolInThisProcess:
    """Stands in for the local pool, whose processes take seconds to start."""

    def __init__(self, conditions, first_task, size=None):
        self.conditions, self.first_task, self.waiting = conditions, first_task, deque()

    def submit(self, job):
        self.waiting.append(job)

    def next_ended(self):
        job = self.waiting.popleft()
        return job, work(job, self.conditions, self.first_task(job.start) if job.start else None)

    def close(self):
        pass
