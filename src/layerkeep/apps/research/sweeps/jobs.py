"""One piece of a sweep's work, as a worker does it. All that goes in and comes out is a value, not a file."""

import contextlib
import threading
import time
import warnings
from dataclasses import dataclass
from typing import Literal, Self

import torch
from pydantic import BaseModel, model_validator
from safetensors.torch import load, save

from layerkeep.apps.research.methods.baselines import prefixed, unprefixed
from layerkeep.apps.research.runs.arguments import learns_from_steps
from layerkeep.apps.research.runs.experiment import Experiment
from layerkeep.apps.research.runs.recipe import MeasuredSchedule, Recipe, ReplayTable, TunaTable
from layerkeep.apps.research.runs.recipe_file import override
from layerkeep.apps.research.runs.results import History
from layerkeep.apps.research.runs.run_folder import provenance
from layerkeep.system.errors import LayerkeepError, LayerkeepWarning
from layerkeep.training.loop import DivergedError

Status = Literal["finished", "diverged", "failed"]

# Torch's random state and thread count belong to the process, and a Dask worker may have several threads.
_ONE_JOB_A_PROCESS = threading.Lock()


class Record(BaseModel, frozen=True):
    """How a job ended. Only a finished one has a history."""

    status: Status
    message: str = ""
    warnings: list[str] = []
    history: History | None = None
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    data_checksum: str | None = None
    backbone_checksum: str | None = None
    environment: dict[str, str | int] = {}

    @model_validator(mode="after")
    def _finished_has_accuracies(self) -> Self:
        if (self.status == "finished") != bool(self.history and self.history.learned):
            raise ValueError("a job has a history exactly if it finished")
        return self

    @property
    def arithmetic(self) -> dict[str, str]:
        """What, beside the recipe and its inputs, decides the numbers."""
        keys = {"layerkeep": "versions of layerkeep", "torch": "versions of torch"}
        keys |= {"device": "kinds of device", "threads": "numbers of threads"}
        return {name: str(self.environment.get(key)).partition(":")[0] for key, name in keys.items()}


@dataclass(frozen=True)
class Outcome:
    record: Record
    tensors: bytes | None = None
    """After a shared first task, the model and the method as safetensors."""


@dataclass(frozen=True)
class Conditions:
    """What all of a sweep's jobs run under. `loaders` counts each job's loader processes."""

    data_dir: str | None = None
    device: str = "auto"
    threads: int = 1
    loaders: int | None = None


@dataclass(frozen=True)
class Job:
    """A run, or with `only_first` a shared first task. `start` names the one that a run goes on from."""

    name: str
    recipe: Recipe
    only_first: bool = False
    start: str | None = None


def first_task_of(recipe: Recipe) -> Recipe | None:
    """The recipe without what cannot affect task 1. None if the importance has to watch that task."""
    if recipe.protection is not None and learns_from_steps(recipe.protection):
        return None
    method, idle = recipe.method, ["protection"]
    if isinstance(method, ReplayTable):
        idle += ["method.replayed"]
    if isinstance(method, TunaTable) and not isinstance(method.schedule, MeasuredSchedule):
        idle += ["method.schedule", "method.orthogonality"]
    return override(recipe, dict.fromkeys(idle))


def work(job: Job, conditions: Conditions, start: Outcome | None) -> Outcome:
    """Never raises: a job that goes wrong says so in its record."""
    with _ONE_JOB_A_PROCESS, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LayerkeepWarning)
        torch.set_num_threads(conditions.threads)
        began, began_cpu = time.perf_counter(), time.process_time()
        try:
            outcome = _trained(job, conditions, start)
        except DivergedError as error:
            outcome = Outcome(Record(status="diverged", message=str(error)))
        except Exception as error:
            message = str(error) if isinstance(error, LayerkeepError) else f"{type(error).__name__}: {error}"
            outcome = Outcome(Record(status="failed", message=message))
        ours = {str(each.message): None for each in caught if each.category is LayerkeepWarning}
        times = {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - began_cpu}
    return Outcome(outcome.record.model_copy(update={"warnings": list(ours), **times}), outcome.tensors)


def _trained(job: Job, conditions: Conditions, start: Outcome | None) -> Outcome:
    experiment = Experiment(
        job.recipe, data_dir=conditions.data_dir, device=conditions.device, workers=conditions.loaders
    )
    origin, tasks = provenance(experiment), len(experiment.stream.tasks)
    with contextlib.closing(experiment):
        if start is not None and _would_train_the_same(start.record, start.record.model_copy(update=origin)):
            _restore(experiment, start)
        while experiment.history.learned < (1 if job.only_first else tasks):
            experiment.advance(consolidate=experiment.history.learned + 1 < tasks)
    record = Record(status="finished", history=experiment.history, **origin)
    return Outcome(record, _tensors(experiment) if job.only_first else None)


def _would_train_the_same(then: Record, now: Record) -> bool:
    """Not if the user's data has changed since, say, or the first task came from a GPU."""
    checksums = [(each.data_checksum, each.backbone_checksum) for each in (then, now)]
    return checksums[0] == checksums[1] and then.arithmetic == now.arithmetic


def _tensors(experiment: Experiment) -> bytes:
    state = experiment.model.state_dict(prefix="model.") | prefixed("method.", experiment.method.state_dict())
    return save({name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items()})


def _restore(experiment: Experiment, start: Outcome) -> None:
    assert start.tensors is not None and start.record.history is not None
    state = {name: tensor.clone() for name, tensor in load(start.tensors).items()}
    experiment.model.eval().load_state_dict(unprefixed("model.", state))
    if method_state := unprefixed("method.", state):
        experiment.method.load_state_dict(method_state)
    experiment.history = start.record.history.model_copy(deep=True)
    if not experiment.finished:
        experiment.consolidate(0)
