"""One recipe's task sequence: train, consolidate and evaluate, a task at a time."""

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

import layerkeep as lk
from layerkeep.data.catalog import load_dataset
from layerkeep.data.images import ImageDataset
from layerkeep.data.samples import OrderedBatches, Samples, batches_per_epoch, shuffled_batches
from layerkeep.data.streams import TaskStream, build_stream
from layerkeep.errors import LayerkeepWarning
from layerkeep.experiments.baselines import METHODS
from layerkeep.experiments.devices import choose_device, derive_seed, keep_freed_memory, repeatable
from layerkeep.experiments.metrics import Row
from layerkeep.experiments.protection import consolidate_arguments, keeper_arguments, learns_from_steps
from layerkeep.experiments.recipe import Mlp, Recipe
from layerkeep.experiments.results import Accuracies, History, Results
from layerkeep.experiments.training import build_optimizer, build_scheduler, train
from layerkeep.models.classifier import Classifier
from layerkeep.models.small_networks import medium_cnn, mlp, small_cnn


@dataclass(frozen=True)
class Progress:
    """Where training stands. `task` and `step` count from 1."""

    task: int
    tasks: int
    step: int
    steps: int
    loss: float


class Experiment:
    """The model, the keeper and the history of one run. Between tasks, those three are its whole state."""

    def __init__(
        self,
        recipe: Recipe,
        *,
        data_dir: str | os.PathLike[str] | None = None,
        device: str = "auto",
        progress: Callable[[Progress], None] = lambda _: None,
    ) -> None:
        self.recipe = recipe
        self.device = choose_device(device)
        keep_freed_memory()
        self.progress = progress
        self.dataset = load_dataset(recipe.data.name, data_dir)
        self.stream = _build_stream(recipe, self.dataset)
        self.model = _build_model(recipe, self.dataset, self.stream).to(self.device)
        self.method = METHODS[recipe.method.name](self.model, self.stream)
        self.keeper = None
        if recipe.protection is not None:
            self.keeper = lk.Keeper(self.model, **keeper_arguments(recipe.protection))
            _warn_of_new_classes(recipe)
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

    def advance(self) -> None:
        """Learn the next task."""
        task = self.history.learned
        if task == 0 and self.stream.scenario == "domain":
            for accuracies, samples in self._splits():
                accuracies.untrained = self._measure(samples, learned=0, tasks=len(samples))
        self.train(task)
        self.consolidate(task)
        self.evaluate(self.method.learned_after(task))

    def train(self, task: int) -> None:
        settings, seed = self.recipe.training, self.recipe.seed
        samples = self.method.samples(task)
        steps = settings.steps_for(task, batches_per_epoch(samples, settings.batch_size))
        batches = shuffled_batches(
            samples, settings.batch_size, self.device, derive_seed(seed, "order", task)
        )
        optimizer = build_optimizer(self.method.prepare(task), settings)
        scheduler = build_scheduler(optimizer, settings, steps)
        shown = self.method.learned_after(task), len(self.stream.tasks)
        with (
            self._timed("training"),
            repeatable(derive_seed(seed, "training", task), self.device),
            self._protected(optimizer, task),
        ):
            train(
                optimizer,
                scheduler,
                lambda batch: self.method.loss(task, batch),
                batches,
                steps,
                lambda step, loss: self.progress(Progress(*shown, step, steps, loss)),
            )

    def consolidate(self, task: int) -> None:
        if self.keeper is None or self.recipe.protection is None:
            return
        seed = derive_seed(self.recipe.seed, "consolidation", task)
        heads = self.stream.heads(task)
        with self._timed("consolidation"), repeatable(seed, self.device):
            self.keeper.consolidate(
                self.batches(self.stream.tasks[task].train),
                name=f"task {task + 1}",
                forward=lambda model, batch: model(batch[0], heads),
                seed=seed,
                **consolidate_arguments(self.recipe.protection),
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
        return OrderedBatches(samples, self.recipe.training.batch_size, self.device)

    def close(self) -> None:
        if self.keeper is not None:
            self.keeper.close()

    def _splits(self) -> Iterator[tuple[Accuracies, list[Samples]]]:
        yield self.history.test, [task.test for task in self.stream.tasks]
        if self.history.validation is not None:
            yield self.history.validation, [task.validation for task in self.stream.tasks]

    def _measure(self, samples_by_task: list[Samples], learned: int, tasks: int) -> Row:
        row: Row = [None] * len(samples_by_task)
        self.model.eval()
        with self._timed("evaluation"), torch.no_grad():
            for task, samples in enumerate(samples_by_task[:tasks]):
                correct = sum(
                    (self.method.logits(task, learned, inputs).argmax(1) == labels).sum()
                    for inputs, labels in self.batches(samples)
                )
                row[task] = int(correct) / len(samples)
        return row

    @contextlib.contextmanager
    def _protected(self, optimizer: torch.optim.Optimizer, task: int) -> Iterator[None]:
        protection = self.recipe.protection
        if self.keeper is None or protection is None or (task == 0 and not learns_from_steps(protection)):
            yield
            return
        handle = self.keeper.attach(optimizer)
        try:
            yield
        finally:
            handle.remove()

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds = self.history.seconds
        setattr(seconds, phase, getattr(seconds, phase) + time.perf_counter() - start)


def _build_stream(recipe: Recipe, dataset: ImageDataset) -> TaskStream:
    data = recipe.data
    return build_stream(
        dataset,
        kind=data.stream,
        scenario=data.scenario,
        tasks=data.tasks,
        validation=data.validation,
        seed=derive_seed(recipe.seed, "data"),
        train_per_class=data.train_per_class,
        test_per_class=data.test_per_class,
    )


def _build_model(recipe: Recipe, dataset: ImageDataset, stream: TaskStream) -> Classifier:
    # Built on the CPU, so that every device starts from the same weights.
    with repeatable(derive_seed(recipe.seed, "weights"), torch.device("cpu")):
        if isinstance(recipe.model, Mlp):
            return mlp(dataset.input_shape, stream.head_sizes, recipe.model.hidden)
        cnn = small_cnn if recipe.model.name == "small-cnn" else medium_cnn
        return cnn(dataset.input_shape, stream.head_sizes)


def _warn_of_new_classes(recipe: Recipe) -> None:
    if recipe.data.scenario == "class" and recipe.data.tasks > 1:
        warnings.warn(
            "A penalty alone does little in the class-incremental scenario: old and new classes are never "
            "trained against each other, so the newest win. Expect about the accuracy of fine-tuning, or "
            "set data.scenario to 'task'.",
            LayerkeepWarning,
            stacklevel=3,
        )
