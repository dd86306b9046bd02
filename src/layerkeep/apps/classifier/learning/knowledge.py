"""All that a classifier keeps of its data."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from layerkeep.apps.classifier.heads.forecast import Mistakes
from layerkeep.apps.classifier.heads.statistics import Labels, Statistics
from layerkeep.apps.classifier.learning.reservoir import Reservoir
from layerkeep.system.errors import LayerkeepError


@dataclass(frozen=True)
class Knowledge:
    statistics: Statistics
    fingerprints: Mapping[Labels, Sequence[int]] = field(default_factory=dict)
    """Of the samples that can be corrected: those learned since the backbone last changed."""
    earlier_fingerprints: Mapping[Labels, Sequence[int]] = field(default_factory=dict)
    """Of the samples from before that."""
    mistakes: Mapping[Labels, Mistakes] = field(default_factory=dict)
    checksums: Sequence[bytes] = ()
    """Of each update's data."""
    former_names: Mapping[str, str] = field(default_factory=dict)
    """What each class that was renamed or merged is called now."""
    reservoir: Reservoir = field(default_factory=Reservoir.empty)

    def recognising(self, fingerprints: Tensor, labels: Sequence[Labels]) -> Self:
        known = defaultdict(list, {group: list(own) for group, own in self.fingerprints.items()})
        for fingerprint, group in zip(fingerprints.tolist(), labels, strict=True):
            known[group].append(fingerprint)
        return replace(self, fingerprints=dict(known))

    def learned(self) -> set[tuple[int, Labels]]:
        """The fingerprint and the labels of each sample."""
        both = (*self.fingerprints.items(), *self.earlier_fingerprints.items())
        return {(fingerprint, group) for group, own in both for fingerprint in own}

    def have_been_learned(self, fingerprints: Tensor) -> Tensor:
        learned = torch.tensor([fingerprint for fingerprint, _ in self.learned()], dtype=torch.int64)
        return torch.isin(fingerprints, learned)

    def after_training(self) -> Self:
        """The features of the samples so far can no longer be computed."""
        earlier = {
            group: [*self.earlier_fingerprints.get(group, ()), *self.fingerprints.get(group, ())]
            for group in self.statistics.groups
        }
        return replace(self, fingerprints={}, earlier_fingerprints=earlier)

    def renamed(self, names: Mapping[str, str | None]) -> Self:
        """Classes that end with the same name are merged, and None removes one."""
        changes = {
            group: tuple(sorted({now for name in group if (now := names.get(name, name)) is not None}))
            for group in self.statistics.groups
        }
        earlier = {old: names.get(now, now) for old, now in self.former_names.items()}
        former = {old: now for old, now in (earlier | dict(names)).items() if now is not None}
        return replace(self.relabelled(changes), former_names=former)

    def relabelled(self, changes: Mapping[Labels, Labels]) -> Self:
        targets = {group: changes.get(group, group) for group in self.statistics.groups}
        if len(set(targets.values()) - {()}) < 2:
            raise LayerkeepError("That would leave fewer than two classes. Teach the model others first.")
        statistics = self.statistics.relabelled(changes)
        fingerprints, mistakes = defaultdict[Labels, list[int]](list), defaultdict[Labels, Mistakes](Mistakes)
        earlier = defaultdict[Labels, list[int]](list)
        for group, target in targets.items():
            if target:
                fingerprints[target] += self.fingerprints.get(group, ())
                earlier[target] += self.earlier_fingerprints.get(group, ())
                mistakes[target] = mistakes[target].plus(self.mistakes.get(group, Mistakes()))
        places = {group: place for place, group in enumerate(statistics.groups)}
        numbers = torch.tensor([places.get(target, -1) for target in targets.values()])
        return replace(
            self,
            statistics=statistics,
            fingerprints=dict(fingerprints),
            earlier_fingerprints=dict(earlier),
            mistakes=dict(mistakes),
            reservoir=self.reservoir.labelled(numbers[self.reservoir.labels]),
        )
