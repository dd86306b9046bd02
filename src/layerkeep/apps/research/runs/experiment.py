"""One recipe's task sequence: train, consolidate and evaluate, a task at a time."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

import layerkeep as lk
from layerkeep.apps.research.runs.arguments import (
    build_optimizer,
    build_scheduler,
    check_layers,
    check_profiling,
    consolidate_arguments,
    keeper_arguments,
    learns_from_steps,
    profile_task,
)
from layerkeep.apps.research.runs.assembly import assemble, build_engine
from layerkeep.apps.research.runs.recipe import Recipe
from layerkeep.apps.research.runs.results import Accuracies, History, Results, Row
from layerkeep.data.samples import OrderedBatches, Samples, batches_per_epoch
from layerkeep.system.devices import choose_device, derive_seed, keep_freed_memory, repeatable
from layerkeep.system.errors import NotFiniteError, warn
from layerkeep.training.loop import DivergedError, TrainingPlan


@dataclass(frozen=True)
class TrainingStatus:
    """Where training stands. `task` and `step` count from 1. A method that takes no steps has no loss."""

    task: int
    tasks: int
    step: int
    steps: int
    loss: float | None

    @property
    def note(self) -> str:
        return "no training" if self.loss is None else f"loss {self.loss:.3f}"


class Experiment:
    """One run. Between tasks, the model, the method, the keeper and the history are its whole state."""

    def __init__(
        self,
        recipe: Recipe,
        *,
        data_dir: str | os.PathLike[str] | None = None,
        device: str = "auto",
        workers: int | None = None,
        progress: Callable[[TrainingStatus], None] = lambda _: None,
    ) -> None:
        self.recipe = recipe
        self.device = choose_device(device)
        keep_freed_memory()
        self.progress = progress
        self.engine = build_engine(recipe, self.device, workers)
        self.method, self.dataset, self.backbone_checksum = assemble(recipe, data_dir, self.engine)
        self.model, self.stream = self.method.model, self.method.stream
        self.keeper = None
        if recipe.protection is not None:
            self.keeper = lk.Keeper(self.model, **keeper_arguments(recipe.protection))
            check_layers(recipe.protection, self.model)
            _warn_of_new_classes(recipe)
        if recipe.profile is not None:
            check_profiling(recipe.profile, self.method)
        validation = Accuracies(sizes=[len(task.validation) for task in self.stream.tasks])
        self.history = History(
            test=Accuracies(sizes=[len(task.test) for task in self.stream.tasks]),
            validation=validation if recipe.data.validation else None,
        )

    @property
    def finished(self) -> bool:
        return self.history.learned == len(self.stream.tasks)

    def results(self) -> Results:
        """The metrics over the tasks learned so far."""
        return self.history.results()

    def advance(self, consolidate: bool = True) -> None:
        """Learn the next task. A last one need not be consolidated if the keeper is thrown away."""
        task = self.history.learned
        if task == 0 and self.stream.scenario == "domain":
            for accuracies, samples in self._splits():
                accuracies.untrained = self._measure(samples, learned=0, tasks=len(samples))
        if task == 0:
            self._profile(task, learned=0)
        self.train(task)
        if consolidate:
            self.consolidate(task)
        self.evaluate(self.method.learned_after(task))
        self._profile(task, self.history.learned)

    def train(self, task: int) -> None:
        """The method's steps on the task, and what it does after them."""
        seed = derive_seed(self.recipe.seed, "training", task)
        # Each rank has its own dropout.
        with self._timed("training"), repeatable(seed + self.engine.ranks.rank, self.device):
            self._take_steps(task)
            self.model.eval()
            self.method.finish(task, derive_seed(self.recipe.seed, "finishing", task))

    def consolidate(self, task: int) -> None:
        if self.keeper is None or self.recipe.protection is None or not self.method.has_curvature(task):
            return
        seed = derive_seed(self.recipe.seed, "consolidation", task)
        arguments = consolidate_arguments(self.recipe.protection)
        with self._timed("consolidation"), repeatable(seed, self.device), _blaming_the_training():
            self.method.measure(
                self.keeper.consolidate, task, name=f"task {task + 1}", seed=seed, probes=0, **arguments
            )

    def evaluate(self, learned: int) -> None:
        """Record the accuracy matrix's row for `learned` tasks."""
        # Only a shared head can answer for a task not yet learned. Forward transfer needs the next one.
        tasks = learned + 1 if self.stream.scenario == "domain" else learned
        for accuracies, samples in self._splits():
            while len(accuracies.rows) < learned - 1:
                accuracies.rows.append([None] * len(samples))
            accuracies.rows.append(self._measure(samples, learned, tasks))

    def batches(self, samples: Samples) -> OrderedBatches:
        return self.engine.batches(samples)

    def close(self) -> None:
        if self.keeper is not None:
            self.keeper.close()

    def _take_steps(self, task: int) -> None:
        settings, seed, method = self.recipe.training, self.recipe.seed, self.method
        tasks = method.learned_after(task), len(self.stream.tasks)
        if settings is None or not (groups := method.prepare(task, self.recipe.backbone_lr)):
            self.progress(TrainingStatus(*tasks, step=1, steps=1, loss=None))
            return
        steps = settings.steps_for(task, batches_per_epoch(method.epoch_size(task), settings.batch_size))
        order, augmenting = (derive_seed(seed, purpose, task) for purpose in ("order", "augmenting"))
        plan = TrainingPlan(
            method.samples(task),
            method.batch_indices(task, order),
            partial(method.loss, task),
            steps,
            augmenting,
        )
        optimizer = build_optimizer(groups, settings)
        scheduler = build_scheduler(optimizer, settings, steps)

        def report(step: int, loss: float) -> None:
            self.progress(TrainingStatus(*tasks, step, steps, loss))

        with self._protected(optimizer, task):
            self.engine.train(self.model, plan, optimizer, scheduler, report)

    def _profile(self, task: int, learned: int) -> None:
        settings = self.recipe.profile
        # Joint training learns several tasks at once.
        reached = range(task + 1, learned + 1) if learned else [0]
        if settings is None or not set(settings.after) & set(reached):
            return
        if not self.method.has_curvature(task):
            message = f"Task {task + 1} has one class and so no curvature. Its profile is left out."
            warn(message)
            return
        seed = derive_seed(self.recipe.seed, "profiling", learned)
        with _blaming_the_training() if learned else contextlib.nullcontext():
            self.history.profiles[learned] = profile_task(self.method, task, settings, seed)

    def _splits(self) -> Iterator[tuple[Accuracies, list[Samples]]]:
        yield self.history.test, [task.test for task in self.stream.tasks]
        if self.history.validation is not None:
            yield self.history.validation, [task.validation for task in self.stream.tasks]

    def _measure(self, samples_by_task: list[Samples], learned: int, tasks: int) -> Row:
        row: Row = [None] * len(samples_by_task)
        self.model.eval()
        with self._timed("evaluation"):
            for task, samples in enumerate(samples_by_task[:tasks]):
                scores, labels = self.engine.outputs(partial(self.method.scores, task, learned), samples)
                row[task] = int((scores.argmax(1) == labels).sum()) / len(samples)
        return row

    def _protected(
        self, optimizer: torch.optim.Optimizer, task: int
    ) -> contextlib.AbstractContextManager[object]:
        protection = self.recipe.protection
        if self.keeper is None or protection is None or (task == 0 and not learns_from_steps(protection)):
            return contextlib.nullcontext()
        return self.keeper.attach(optimizer)

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds = self.history.seconds
        setattr(seconds, phase, getattr(seconds, phase) + time.perf_counter() - start)


@contextlib.contextmanager
def _blaming_the_training() -> Iterator[None]:
    """The samples have just been trained on, so what overflows now does so from the weights."""
    try:
        yield
    except NotFiniteError as error:
        raise DivergedError("Training diverged: the model's outputs overflow. Lower training.lr.") from error


def _warn_of_new_classes(recipe: Recipe) -> None:
    if recipe.data.scenario == "class" and recipe.data.tasks != 1 and recipe.method.name == "finetune":
        warn(
            "A penalty alone does little in the class-incremental scenario: old and new classes are never "
            "trained against each other, so the newest win. Expect about the accuracy of fine-tuning. "
            "Set method.name to 'slca' or 'replay', or data.scenario to 'task'.",
            stacklevel=3,
        )
