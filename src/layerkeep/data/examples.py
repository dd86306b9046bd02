"""Labelled data of any origin: a user's files, or a split of a named data set."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor

from layerkeep.data.readers.bit_depth import ImageSet
from layerkeep.data.readers.labels import class_name
from layerkeep.system.errors import LayerkeepError


@dataclass(frozen=True)
class Examples:
    """Inputs with their labels, if any. An image is decoded only when it is read."""

    kind: Literal["image", "text", "array", "audio"]
    inputs: Any
    """Texts, `Sound`s, or images in any form that `open_image` takes; for arrays, one tensor."""
    labels: Tensor | None = None
    class_names: Sequence[str] | None = None
    label_problem: str | None = None
    """Why the labels give no class names."""
    places: Sequence[str] = ()
    domains: Tensor | None = None
    standardized: Callable[[int], Tensor] | None = None
    """A built-in data set's image as the built-in networks are trained on it."""
    several_labels: Sequence[tuple[str, ...]] = ()
    """Each sample's class names, where the data gives them as lists."""
    other_cells: Sequence[Mapping[str, str]] = ()
    """Of a table's rows, by column, if they were asked for."""
    bits: int | None = None
    """Those of a 16-bit image that are in use, where a model has settled that."""

    @property
    def count(self) -> int:
        return len(self.inputs)

    @property
    def classes(self) -> int | None:
        """None without labels, and for regression."""
        if self.labels is None or self.labels.is_floating_point():
            return None
        return len(self.class_names) if self.class_names else int(self.labels.max()) + 1

    def place(self, index: int) -> str:
        """Where a user would look the sample up: its file, or "file, row N"."""
        if self.places:
            return self.places[index]
        return str(self.inputs[index]) if isinstance(self.inputs[index], Path) else f"sample {index + 1}"

    def read(self, index: int) -> Any:
        """An RGB PIL image, a string or a tensor."""
        value = self.inputs[index]
        return self.images.open(value, self.place(index)) if self.kind == "image" else value

    @cached_property
    def images(self) -> ImageSet:
        return ImageSet(self.inputs, self.bits)

    def required_labels(self) -> Tensor:
        if self.labels is None:
            raise LayerkeepError(
                f"The data has no labels (from {self.place(0)} on). Name their column with --label-column."
            )
        return self.labels

    def named_labels(self) -> list[str]:
        """Each sample's class name. A number that nothing names is its own name."""
        labels = self.required_labels().long().tolist()
        if self.label_problem:
            raise LayerkeepError(self.label_problem)
        names = [class_name(name) for name in self.class_names or ()]
        return [names[label] if names else str(label) for label in labels]

    def label_sets(self) -> Sequence[tuple[str, ...]]:
        """Each sample's class names, sorted."""
        return self.several_labels or [(name,) for name in self.named_labels()]

    def domain_numbers(self) -> Tensor:
        return torch.zeros(self.count, dtype=torch.int64) if self.domains is None else self.domains

    def split(self, test_every: int = 5) -> tuple[Self, Self]:
        """Training and test data for a source that has no split. Each class of a domain is dealt in turn."""
        train: list[int] = []
        test: list[int] = []
        seen: Counter[tuple[int, str]] = Counter()
        groups = zip(self.domain_numbers().tolist(), self.named_labels(), strict=True)
        for row, group in enumerate(groups):
            (train if seen[group] % test_every else test).append(row)
            seen[group] += 1
        return self._subset(train), self._subset(test)

    def _subset(self, rows: list[int]) -> Self:
        return replace(
            self,
            inputs=self.inputs[rows] if self.kind == "array" else [self.inputs[row] for row in rows],
            labels=self.required_labels()[rows],
            places=[self.place(row) for row in rows],
            domains=self.domain_numbers()[rows],
        )
