"""Heads tried on samples of the new data of which they have seen no copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from layerkeep.apps.classifier.heads.fitting import Setting, row_head
from layerkeep.apps.classifier.heads.statistics import Labels, Statistics
from layerkeep.apps.classifier.learning.knowledge import Knowledge
from layerkeep.apps.classifier.learning.reading import Reading

_VALIDATION_SHARE = 0.15
_FEWEST_TO_SPARE_ONE = 4
_MOST_HELD_OUT_A_CLASS = 100
_ENOUGH_A_CLASS = 32
_NEAR_COPY = 0.25  # of the usual distance between two samples of a class
_ROUNDING = 2e-3


def deal_folds(groups: Tensor, candidates: Tensor, seed: int) -> Tensor:
    """Each sample's fold, or −1. Fold 0 is held out from training, and small classes get further folds."""
    order = torch.randperm(len(groups), generator=torch.Generator().manual_seed(seed))
    order, folds = order[candidates[order]], torch.full_like(groups, -1)
    for group in groups.unique():
        own = order[groups[order] == group]
        if len(own) >= _FEWEST_TO_SPARE_ONE:
            size = min(round(_VALIDATION_SHARE * len(own)), _MOST_HELD_OUT_A_CLASS)
            for fold, rows in enumerate(own.split(size)[: -(-_ENOUGH_A_CLASS // size)]):
                folds[rows] = fold
    return folds


def with_copies(features: Tensor, groups: Tensor, folds: Tensor) -> Tensor:
    """[folds, samples], which marks each fold's samples and all that are nearly the same as one of them."""
    centred = features - features.mean(0)
    within = sum(
        float(own.var(0, correction=0).sum()) * len(own)
        for own in (centred[groups == group] for group in groups.unique())
    )
    radius = max(_NEAR_COPY * (2 * within / len(groups)) ** 0.5, _ROUNDING * float(centred.norm(dim=1).max()))
    marked = folds == torch.arange(max(0, int(folds.max())) + 1)[:, None]
    for fold, own in enumerate(marked):
        for rows in centred[folds == fold].split(256):
            own |= (torch.cdist(rows, centred) <= radius).any(0)
    return marked


@dataclass(frozen=True)
class NewData:
    """An update's samples, and the statistics from before it."""

    earlier: Statistics
    labels: Sequence[Labels]
    groups: Tensor
    """The place of each sample's labels among the groups of the updated statistics."""
    folds: Tensor
    left_out: Tensor
    """[folds, samples]"""

    @classmethod
    def dealt(cls, knowledge: Knowledge, labels: Sequence[Labels], reading: Reading, seed: int) -> Self:
        earlier = knowledge.statistics
        order = [*earlier.groups, *sorted(set(labels) - set(earlier.groups))]
        places = {group: place for place, group in enumerate(order)}
        groups = torch.tensor([places[each] for each in labels])
        one_of_each = {fingerprint: row for row, fingerprint in enumerate(reading.fingerprints.tolist())}
        candidates = torch.isin(torch.arange(len(groups)), torch.tensor(list(one_of_each.values())))
        folds = deal_folds(groups, candidates & ~knowledge.have_been_learned(reading.fingerprints), seed)
        left_out = with_copies(reading.features, groups, folds)
        for fold, own in enumerate(left_out):
            # A class that has only copies of the fold's samples has none to spare.
            emptied = ~torch.isin(groups, groups[~own])
            own[emptied], folds[emptied & (folds == fold)] = False, -1
        return cls(earlier, labels, groups, folds, left_out)

    @property
    def held(self) -> Tensor:
        return self.folds == 0

    def statistics(self, features: Tensor, without_fold: int | None = None) -> Statistics:
        if without_fold is None:
            return self.earlier.adding(features, self.labels)
        (rows,) = torch.where(~self.left_out[without_fold])
        return self.earlier.adding(features[rows], [self.labels[row] for row in rows.tolist()])

    def scores(self, features: Tensor, setting: Setting, fold: int = 0) -> Tensor:
        """Of that fold's samples, by the head of all others."""
        return row_head(self.statistics(features, fold), setting).scores(features[self.folds == fold])

    def answers(self, features: Tensor, setting: Setting, most_folds: int | None = None) -> Tensor:
        """The group that each sample gets while it is held out, or −1."""
        answers = torch.full_like(self.folds, -1)
        for fold in range(len(self.left_out))[:most_folds]:
            if (rows := self.folds == fold).any():
                answers[rows] = self.scores(features, setting, fold).argmax(1)
        return answers

    def accuracy(self, answers: Tensor) -> float | None:
        is_right = (answers == self.groups)[answers >= 0]
        return is_right.double().mean().item() if len(is_right) else None
