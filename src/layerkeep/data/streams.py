"""A data set cut into a sequence of tasks."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from layerkeep.data.images import ImageDataset, LabelledImages
from layerkeep.data.samples import ImageSamples, Samples
from layerkeep.errors import LayerkeepError

Scenario = Literal["task", "domain", "class"]
StreamKind = Literal["split", "permuted"]


@dataclass(frozen=True)
class Task:
    """`classes` are the data set's labels. The samples' labels index the outputs of the task's heads."""

    classes: tuple[int, ...]
    train: Samples
    validation: Samples
    test: Samples


@dataclass(frozen=True)
class TaskStream:
    """Tasks, and the scenario that says which heads answer for each.

    - task: each task has its own head, and the task is known when predicting.
    - domain: all tasks share one head.
    - class: each task adds a head, and all heads so far compete.
    """

    scenario: Scenario
    tasks: tuple[Task, ...]

    @property
    def head_sizes(self) -> list[int]:
        sizes = [len(task.classes) for task in self.tasks]
        return sizes[:1] if self.scenario == "domain" else sizes

    def heads(self, task: int, learned: int | None = None) -> range:
        """The heads that answer for `task` (from 0) once `learned` tasks are known; by default, up to it."""
        if self.scenario == "task":
            return range(task, task + 1)
        if self.scenario == "domain":
            return range(1)
        return range(task + 1 if learned is None else learned)


def build_stream(
    dataset: ImageDataset,
    *,
    kind: StreamKind,
    scenario: Scenario,
    tasks: int,
    validation: float,
    seed: int,
    train_per_class: int | None = None,
    test_per_class: int | None = None,
) -> TaskStream:
    """Split the classes in their order, or give every task after the first its own shuffle of the pixels.

    The share `validation` of each class is cut from the training data. It and the permutations follow `seed`.
    """
    generator = torch.Generator().manual_seed(seed)
    train_rows, validation_rows = _cut_validation(
        _rows_by_class(dataset.train, dataset.classes, train_per_class, generator), validation
    )
    # All seeds are scored on the same test images.
    test_rows = _rows_by_class(
        dataset.test, dataset.classes, test_per_class, torch.Generator().manual_seed(0)
    )
    _, height, width = dataset.input_shape

    built = []
    for index, classes in enumerate(_classes_by_task(dataset, kind, tasks)):
        first_label = index * len(classes) if scenario == "class" else 0
        permuted = kind == "permuted" and index > 0
        permutation = torch.randperm(height * width, generator=generator) if permuted else None
        splits = []
        for images, rows_by_class in (
            (dataset.train, train_rows),
            (dataset.train, validation_rows),
            (dataset.test, test_rows),
        ):
            rows = torch.cat([rows_by_class[label] for label in classes]).sort().values
            labels = images.labels[rows] - classes.start + first_label
            splits.append(ImageSamples(images.pixels, rows, labels, dataset.mean, dataset.std, permutation))
        built.append(Task(tuple(classes), *splits))
    return TaskStream(scenario, tuple(built))


def _classes_by_task(dataset: ImageDataset, kind: StreamKind, tasks: int) -> list[range]:
    if kind == "permuted":
        return [range(dataset.classes)] * tasks
    if dataset.classes % tasks:
        divisors = [str(count) for count in range(1, dataset.classes + 1) if dataset.classes % count == 0]
        raise LayerkeepError(
            f"The {dataset.classes} classes of {dataset.name} do not split evenly into {tasks} tasks. "
            f"Set data.tasks to one of {', '.join(divisors)}."
        )
    size = dataset.classes // tasks
    return [range(start, start + size) for start in range(0, dataset.classes, size)]


def _rows_by_class(
    images: LabelledImages, classes: int, limit: int | None, generator: torch.Generator
) -> list[Tensor]:
    order = torch.randperm(len(images.labels), generator=generator)
    labels = images.labels[order]
    return [order[labels == label][:limit] for label in range(classes)]


def _cut_validation(rows_by_class: list[Tensor], share: float) -> tuple[list[Tensor], list[Tensor]]:
    train, validation = [], []
    for label, rows in enumerate(rows_by_class):
        held_out = max(1, round(share * len(rows))) if share else 0
        if held_out >= len(rows):
            raise LayerkeepError(
                f"Class {label} has no training images left after {held_out} of its {len(rows)} go to "
                "validation. Lower data.validation, or raise data.train_per_class."
            )
        train.append(rows[held_out:])
        validation.append(rows[:held_out])
    return train, validation
