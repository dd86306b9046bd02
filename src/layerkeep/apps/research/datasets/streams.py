"""A data set cut into a sequence of tasks."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from layerkeep.data.datasets.dataset import Dataset
from layerkeep.data.encoders import Encoder, PixelEncoder
from layerkeep.data.examples import Examples
from layerkeep.data.samples import ExampleSamples, Samples
from layerkeep.system.errors import LayerkeepError

Scenario = Literal["task", "domain", "class"]
StreamKind = Literal["split", "permuted", "domains"]
_Group = tuple[int, int]
"""A domain and a class."""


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

    def first_label(self, task: int) -> int:
        """The lowest label among the task's samples."""
        return sum(self.head_sizes[:task]) if self.scenario == "class" else 0

    def heads(self, task: int, learned: int | None = None) -> range:
        """The heads that answer for `task` (from 0) once `learned` tasks are known; by default, up to it."""
        if self.scenario == "task":
            return range(task, task + 1)
        if self.scenario == "domain":
            return range(1)
        return range(task + 1 if learned is None else learned)


def build_stream(
    dataset: Dataset,
    *,
    kind: StreamKind,
    scenario: Scenario,
    tasks: int | None,
    validation: float,
    seed: int,
    increment: int | None = None,
    class_order: int | None = None,
    train_per_class: int | None = None,
    test_per_class: int | None = None,
    encode: Encoder | None = None,
) -> TaskStream:
    """Deal out the classes, or the domains, or give every task after the first its own shuffle of the pixels.

    The share `validation` of each class is cut from the training data. It and the permutations follow `seed`.
    Images and texts need `encode`; the pixels of a built-in set are only standardised.
    """
    generator = torch.Generator().manual_seed(seed)
    by_domain = kind == "domains"
    train_rows, validation_rows = _cut_validation(
        _rows_by_group(dataset.train, by_domain, train_per_class, generator), validation
    )
    # All seeds are scored on the same test samples.
    test_rows = _rows_by_group(dataset.test, by_domain, test_per_class, torch.Generator().manual_seed(0))
    if by_domain:
        groups_by_task = _domain_groups(dataset, list(train_rows), tasks, scenario)
    else:
        groups_by_task = _class_groups(dataset, kind, tasks, increment, class_order)

    built: list[Task] = []
    for groups in groups_by_task:
        classes = tuple(label for _, label in groups)
        if missing := [group for group in groups if group not in train_rows or group not in test_rows]:
            raise LayerkeepError(
                f"Class {missing[0][1]} of {dataset.name} lacks training or test samples. Add some of each."
            )
        first_label = sum(len(task.classes) for task in built) if scenario == "class" else 0
        places = torch.zeros(dataset.classes, dtype=torch.int64)
        places[list(classes)] = first_label + torch.arange(len(classes))
        if dataset.holds_pixels:
            pixels, permuted = math.prod(dataset.input_shape[1:]), kind == "permuted" and built
            permutation = torch.randperm(pixels, generator=generator) if permuted else None
            encode = PixelEncoder(dataset.mean, dataset.std, permutation)
        assert encode is not None
        splits = []
        for split, rows_by_group in (
            (dataset.train, train_rows),
            (dataset.train, validation_rows),
            (dataset.test, test_rows),
        ):
            rows = torch.cat([rows_by_group[group] for group in groups]).sort().values
            splits.append(ExampleSamples(split, rows, places[split.required_labels()[rows]], encode))
        built.append(Task(classes, *splits))
    return TaskStream(scenario, tuple(built))


def _class_groups(
    dataset: Dataset,
    kind: StreamKind,
    tasks: int | None,
    increment: int | None,
    class_order: int | None,
) -> list[list[_Group]]:
    count = dataset.classes
    # The published orders come from NumPy's legacy generator.
    order = range(count) if class_order is None else np.random.RandomState(class_order).permutation(count)
    groups = [(0, int(label)) for label in order]
    if kind == "permuted":
        if not dataset.holds_pixels:
            raise LayerkeepError(
                "A permuted stream needs cifar100, mnist or digits as they are, on a built-in network. "
                "Choose another data.stream, or remove data.image_size and data.augment."
            )
        return [groups] * (tasks or 1)
    if increment is None:
        if tasks is None or count % tasks:
            divisors = [str(number) for number in range(1, count + 1) if count % number == 0]
            raise LayerkeepError(
                f"The {count} classes of {dataset.name} do not split evenly into {tasks} tasks. "
                f"Set data.tasks to one of {', '.join(divisors)}, or give data.increment."
            )
        increment = count // tasks
    dealt = [groups[start : start + increment] for start in range(0, count, increment)]
    return _first(dealt, tasks, f"The {count} classes of {dataset.name} make only")


def _domain_groups(
    dataset: Dataset, groups: list[_Group], tasks: int | None, scenario: Scenario
) -> list[list[_Group]]:
    if not (domains := dataset.domains):
        raise LayerkeepError(f"{dataset.name} has no domains. Set data.stream to 'split' or 'permuted'.")
    dealt = [[group for group in groups if group[0] == domain] for domain in range(len(domains))]
    dealt = _first(dealt, tasks, f"The domains of {dataset.name} make only")
    if [] in dealt:
        raise LayerkeepError(f"The domain {domains[dealt.index([])]} has no training samples. Add some.")
    if scenario == "domain" and len({tuple(label for _, label in own) for own in dealt}) > 1:
        raise LayerkeepError(
            f"The domains of {dataset.name} have different classes, so they cannot share one head. "
            "Set data.scenario to 'task'."
        )
    return dealt


def _first(dealt: list[list[_Group]], tasks: int | None, shortage: str) -> list[list[_Group]]:
    if tasks is not None and tasks > len(dealt):
        raise LayerkeepError(f"{shortage} {len(dealt)} tasks. Lower data.tasks, or remove it.")
    return dealt[:tasks]


def _rows_by_group(
    split: Examples, by_domain: bool, limit: int | None, generator: torch.Generator
) -> dict[_Group, Tensor]:
    order = torch.randperm(split.count, generator=generator)
    labels = split.required_labels()[order]
    domains = split.domain_numbers()[order] if by_domain else torch.zeros_like(labels)
    return {
        (domain, label): order[(domains == domain) & (labels == label)][:limit]
        for domain, label in sorted(set(zip(domains.tolist(), labels.tolist(), strict=True)))
    }


def _cut_validation(
    rows_by_group: dict[_Group, Tensor], share: float
) -> tuple[dict[_Group, Tensor], dict[_Group, Tensor]]:
    train, validation = {}, {}
    for group, rows in rows_by_group.items():
        held_out = max(1, round(share * len(rows))) if share else 0
        if held_out >= len(rows):
            raise LayerkeepError(
                f"Class {group[1]} has no training samples left after {held_out} of its {len(rows)} go to "
                "validation. Lower data.validation, or raise data.train_per_class."
            )
        train[group], validation[group] = rows[held_out:], rows[:held_out]
    return train, validation
