"""All that a head is computed from. It does not depend on which update brought a sample."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from layerkeep.apps.classifier.heads.discriminant import SAMPLES_A_ROW_IS_WORTH, Pooled, shrunk_covariance
from layerkeep.apps.classifier.heads.moments import Moments

Labels = tuple[str, ...]
"""A sample's classes, sorted. Mostly there is one."""


@dataclass(frozen=True)
class Statistics:
    """The moments of each group, which is the samples that have the same labels."""

    blocks: tuple[int, ...]
    """The sizes of the features' parts. The last is the backbone's own output."""
    groups: Mapping[Labels, Moments] = field(default_factory=dict)
    pooled: Pooled | None = None

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(name for labels in self.groups for name in labels))

    @property
    def has_several_labels(self) -> bool:
        return any(len(labels) > 1 for labels in self.groups)

    @property
    def classes_without_scatter(self) -> set[str]:
        """Some of their samples are from format 1, or are those of a user's own classifier."""
        return {name for group, moments in self.groups.items() if not moments.is_whole for name in group}

    @cached_property
    def members(self) -> Tensor:
        """[groups, classes]"""
        places = {name: place for place, name in enumerate(self.classes)}
        members = torch.zeros(len(self.groups), len(places))
        for row, labels in enumerate(self.groups):
            members[row, [places[name] for name in labels]] = 1
        return members

    @property
    def counts(self) -> Tensor:
        return torch.tensor([each.count for each in self.groups.values()], dtype=torch.float64)

    @property
    def sizes(self) -> dict[str, int]:
        """The samples of each class."""
        return dict(zip(self.classes, (self.counts @ self.members.double()).long().tolist(), strict=True))

    @property
    def freedom(self) -> int:
        return sum(each.freedom for each in self.groups.values()) + (
            self.pooled.freedom if self.pooled else 0
        )

    @cached_property
    def scatter(self) -> Tensor:
        axes = torch.cat([each.axes for each in self.groups.values()])
        return axes.T @ axes + (self.pooled.scatter if self.pooled else 0)

    @property
    def covariance(self) -> Tensor:
        return shrunk_covariance(self._measured_means, self.scatter, self.freedom)

    @cached_property
    def means_and_offsets(self) -> tuple[Tensor, Tensor]:
        """The rows of a user's own classifier have a say in the means, and add offsets to the scores."""
        if self.pooled and self.pooled.inherited:
            return self.pooled.inherited.blended(self.counts, self._measured_means, self.covariance)
        return self._measured_means, torch.zeros_like(self.counts)

    @property
    def _measured_means(self) -> Tensor:
        return torch.stack([each.mean for each in self.groups.values()])

    def numbers(self, labels: Sequence[Labels]) -> Tensor:
        places = {group: place for place, group in enumerate(self.groups)}
        return torch.tensor([places[each] for each in labels], dtype=torch.int64)

    def adding(self, features: Tensor, labels: Sequence[Labels]) -> Self:
        """New groups go last, in sorted order."""
        groups = dict(self.groups)
        for group, rows in _by_group(labels):
            added = Moments.of(features[rows])
            groups[group] = groups[group] + added if group in groups else added
        return replace(self, groups=groups)

    def without(self, features: Tensor, labels: Sequence[Labels]) -> Self:
        """A group that this leaves empty stays until `relabelled` drops it."""
        left = {group: self.groups[group].without(features[rows]) for group, rows in _by_group(labels)}
        return replace(self, groups={**self.groups, **left})

    def relabelled(self, changes: Mapping[Labels, Labels]) -> Self:
        """Groups that end with the same labels are joined, and one with none is dropped."""
        sources = defaultdict[Labels, list[int]](list)
        for place, group in enumerate(self.groups):
            if target := changes.get(group, group):
                sources[target].append(place)
        moments, pooled = list(self.groups.values()), self.pooled
        if pooled and (inherited := pooled.inherited):
            alone = {own[0]: place for place, own in enumerate(sources.values()) if len(own) == 1}
            for place in set(inherited.places.tolist()) - set(alone):
                # A row cannot be added to another, and the samples that it stands for can.
                count, mean = moments[place].count + SAMPLES_A_ROW_IS_WORTH, self.means_and_offsets[0][place]
                moments[place] = replace(moments[place], count=count, mean=mean)
            places = torch.tensor([alone.get(place, -1) for place in inherited.places.tolist()])
            pooled = replace(pooled, inherited=inherited.moved(places, self.covariance))
        groups = {
            target: sum((moments[at] for at in own[1:]), moments[own[0]]) for target, own in sources.items()
        }
        return replace(self, groups=groups, pooled=pooled)


def _by_group(labels: Sequence[Labels]) -> Iterator[tuple[Labels, list[int]]]:
    rows = defaultdict[Labels, list[int]](list)
    for row, group in enumerate(labels):
        rows[group].append(row)
    yield from sorted(rows.items())
