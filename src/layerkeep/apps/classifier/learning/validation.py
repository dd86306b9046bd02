"""Heads tried on samples of the new data that they have not seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from layerkeep.apps.classifier.heads.fitting import Setting, row_head
from layerkeep.apps.classifier.heads.statistics import Labels, Statistics

_VALIDATION_SHARE = 0.15
_FEWEST_TO_SPARE_ONE = 4
_MOST_HELD_OUT_A_CLASS = 100
_ENOUGH_A_CLASS = 32


def deal_folds(groups: Tensor, seed: int) -> Tensor:
    """Each sample's fold, or −1. Fold 0 is the validation data, and small classes get further folds."""
    order = torch.randperm(len(groups), generator=torch.Generator().manual_seed(seed))
    folds = torch.full_like(groups, -1)
    for group in groups.unique():
        own = order[groups[order] == group]
        if len(own) >= _FEWEST_TO_SPARE_ONE:
            size = min(round(_VALIDATION_SHARE * len(own)), _MOST_HELD_OUT_A_CLASS)
            for fold, rows in enumerate(own.split(size)[: -(-_ENOUGH_A_CLASS // size)]):
                folds[rows] = fold
    return folds


@dataclass(frozen=True)
class NewData:
    """An update's samples, and the statistics from before it."""

    earlier: Statistics
    labels: Sequence[Labels]
    groups: Tensor
    """The place of each sample's labels among the groups of the updated statistics."""
    folds: Tensor

    @classmethod
    def dealt(cls, earlier: Statistics, labels: Sequence[Labels], seed: int) -> Self:
        order = [*earlier.groups, *sorted(set(labels) - set(earlier.groups))]
        places = {group: place for place, group in enumerate(order)}
        groups = torch.tensor([places[each] for each in labels])
        return cls(earlier, labels, groups, deal_folds(groups, seed))

    @property
    def held(self) -> Tensor:
        return self.folds == 0

    def statistics(self, features: Tensor, without_fold: int | None = None) -> Statistics:
        if without_fold is None:
            return self.earlier.adding(features, self.labels)
        (rows,) = torch.where(self.folds != without_fold)
        return self.earlier.adding(features[rows], [self.labels[row] for row in rows.tolist()])

    def scores(self, features: Tensor, setting: Setting, fold: int = 0) -> Tensor:
        """Of that fold's samples, by the head of all others."""
        return row_head(self.statistics(features, fold), setting).scores(features[self.folds == fold])

    def are_right(self, features: Tensor, setting: Setting, fold: int = 0) -> Tensor:
        return self.scores(features, setting, fold).argmax(1) == self.groups[self.folds == fold]
