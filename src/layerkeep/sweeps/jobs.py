"""One piece of a sweep's work, as a worker does it. All that goes in and comes out is a value, not a file."""

import contextlib
import threading
import time
import warnings
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import BaseModel
from safetensors.torch import load, save

from layerkeep.errors import LayerkeepError, LayerkeepWarning
from layerkeep.experiments.experiment import Experiment
from layerkeep.experiments.protection import learns_from_steps
from layerkeep.experiments.recipe import MeasuredSchedule, Recipe, Replay, Tuna
from layerkeep.experiments.recipe_file import override
from layerkeep.experiments.results import History
from layerkeep.experiments.run_folder import environment_of
from layerkeep.methods.loop import DivergedError

Status = Literal["finished", "diverged", "failed"]

# Torch's random state and thread count belong to the process, and a Dask worker may have several threads.
_ONE_JOB_A_PROCESS = threading.Lock()


class Record(BaseModel, frozen=True):
    """How a job ended. Only a finished one has a history."""

    status: Status
    message: str = ""
    warnings: list[str] = []
    history: History | None = None
    cpu_seconds: float = 0.0
    data_checksum: str | None = None
    backbone_checksum: str | None = None
    environment: dict[str, str | int] = {}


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
    if isinstance(method, Replay):
        idle += ["method.replayed"]
    if isinstance(method, Tuna) and not isinstance(method.schedule, MeasuredSchedule):
        idle += ["method.schedule", "method.orthogonality"]
    return override(recipe, dict.fromkeys(idle))


def work(job: Job, conditions: Conditions, start: Outcome | None) -> Outcome:
    """Never raises: a job that goes wrong says so in its record."""
    with _ONE_JOB_A_PROCESS, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LayerkeepWarning)
        torch.set_num_threads(conditions.threads)
        began = time.process_time()
        try:
            outcome = _trained(job, conditions, start)
        except DivergedError as error:
            outcome = Outcome(Record(status="diverged", message=str(error)))
        except Exception as error:
            message = str(error) if isinstance(error, LayerkeepError) else f"{type(error).__name__}: {error}"
            outcome = Outcome(Record(status="failed", message=message))
        ours = {str(each.message): None for each in caught if each.category is LayerkeepWarning}
        account = {"warnings": list(ours), "cpu_seconds": time.process_time() - began}
    return Outcome(outcome.record.model_copy(update=account), outcome.tensors)


def _trained(job: Job, conditions: Conditions, start: Outcome | None) -> Outcome:
    experiment = Experiment(
        job.recipe, data_dir=conditions.data_dir, device=conditions.device, workers=conditions.loaders
    )
    checksums = experiment.dataset.checksum(), experiment.backbone_checksum
    tasks = len(experiment.stream.tasks)
    with contextlib.closing(experiment):
        # A first task from other data or weights, say before the user's folder changed, is of no use.
        if start is not None and checksums == (start.record.data_checksum, start.record.backbone_checksum):
            _restore(experiment, start)
        while experiment.history.learned < (1 if job.only_first else tasks):
            experiment.advance(consolidate=experiment.history.learned + 1 < tasks)
    record = Record(
        status="finished",
        history=experiment.history,
        data_checksum=checksums[0],
        backbone_checksum=checksums[1],
        environment=environment_of(experiment),
    )
    return Outcome(record, _tensors(experiment) if job.only_first else None)


def _tensors(experiment: Experiment) -> bytes:
    parts = {"model": experiment.model.state_dict(), "method": experiment.method.state_dict()}
    return save(
        {
            f"{part}.{name}": tensor.to("cpu", copy=True).contiguous()
            for part, state in parts.items()
            for name, tensor in state.items()
        }
    )


def _restore(experiment: Experiment, start: Outcome) -> None:
    assert start.tensors is not None and start.record.history is not None
    parts: dict[str, dict[str, torch.Tensor]] = {"model": {}, "method": {}}
    for key, tensor in load(start.tensors).items():
        part, _, name = key.partition(".")
        parts[part][name] = tensor.clone()
    experiment.model.eval().load_state_dict(parts["model"])
    if parts["method"]:
        experiment.method.load_state_dict(parts["method"])
    experiment.history = start.record.history.model_copy(deep=True)
    if not experiment.finished:
        experiment.consolidate(0)
