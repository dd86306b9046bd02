"""How each class will fare on unseen samples, when its own are gone.

Stand-ins show where a class's samples go among all present classes. They are smoother than real samples,
so their mistakes are weighed against the real ones that were counted when the samples were at hand.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from layerkeep.apps.classifier.heads.fitting import CrossValidation, Setting, answers_without
from layerkeep.apps.classifier.heads.statistics import Labels, Statistics

_PRIOR_MISTAKES = 5


class Mistakes(NamedTuple):
    """What a group's samples added at their time: by real cross-validation, and by that of stand-ins."""

    real: float = 0.0
    expected: float = 0.0

    def plus(self, other: "Mistakes") -> "Mistakes":
        return Mistakes(self.real + other.real, self.expected + other.expected)


@dataclass(frozen=True)
class Outlook:
    """Shares of each class's samples. They are NaN for a class of a single sample."""

    accuracy: Tensor
    taken_by_new: Tensor
    confusion: Tensor
    """[true class, class given in its place]"""


def counting(
    counted: Mapping[Labels, Mistakes],
    before: Statistics,
    after: Statistics,
    setting: Setting,
    groups: Tensor,
    answers: Tensor,
) -> dict[Labels, Mistakes]:
    """With the mistakes of an update whose samples are of these `groups`. An answer of −1 is none."""
    count, answered = len(after.groups), answers >= 0
    real = groups.bincount(minlength=count) * _error_rates(groups[answered], answers[answered], count)
    touched = groups.unique().tolist()
    expected = _expected_mistakes(after, setting, touched)
    if known := [group for group in touched if group < len(before.groups)]:
        expected[known] -= _expected_mistakes(before, setting, known)[known].nan_to_num()
    totals = dict(counted)
    for group, added in zip(after.groups, torch.stack([real, expected], 1), strict=True):
        if added.isfinite().all():
            totals[group] = totals.get(group, Mistakes()).plus(Mistakes(*added.tolist()))
    return totals


def _expected_mistakes(statistics: Statistics, setting: Setting, chosen: list[int]) -> Tensor:
    return statistics.counts * _error_rates(
        *answers_without(statistics, setting, chosen), len(statistics.groups)
    )


def _error_rates(groups: Tensor, answers: Tensor, count: int) -> Tensor:
    """NaN for a group without samples."""
    return groups.bincount((answers != groups).double(), count) / groups.bincount(minlength=count)


def outlook(
    statistics: Statistics, checked: CrossValidation, counted: Mapping[Labels, Mistakes], old: Collection[str]
) -> Outlook:
    """`old` are the classes from before the update."""
    real, expected = torch.tensor([counted.get(group, Mistakes()) for group in statistics.groups]).T
    ratio = (real.sum() + _PRIOR_MISTAKES) / (expected.sum().clamp(min=0) + _PRIOR_MISTAKES)
    members, counts = statistics.members, statistics.counts.clamp(min=1).float()
    weights = (counts / checked.groups.bincount(minlength=len(counts)))[checked.groups]
    truth = members[checked.groups] * weights[:, None]
    truth = truth / truth.sum(0)

    is_new = torch.tensor([not set(group) <= set(old) for group in statistics.groups])
    given = members[checked.scores.argmax(1)]
    given_before = members[checked.scores.masked_fill(is_new, -torch.inf).argmax(1)]
    errors = ratio * (truth * (1 - given)).sum(0) + (real - ratio * expected) @ members / (counts @ members)
    errors = errors.where(members[checked.groups].sum(0) > 0, torch.nan)
    # Noise takes some classes below 0, and cutting only that off would raise the mean.
    kept = errors.clamp(min=0)
    errors = (kept * errors.nansum() / kept.nansum().clamp(min=1e-9)).clamp(0, 1)
    taken = ratio * (truth * (1 - given) * given_before).sum(0)
    confusion = ratio * (truth * (1 - given)).T @ (given * (1 - members[checked.groups]))
    return Outlook(1 - errors, taken.minimum(errors), confusion.minimum(errors[:, None]))


def newly_mistaken(before: Statistics, after: Statistics, setting: Setting) -> tuple[Tensor, Tensor]:
    """How many more of each earlier group's stand-ins go to each other group now, and how many it has."""
    old, counts = len(before.groups), []
    for statistics in (before, after):
        groups, answers = answers_without(statistics, setting, range(old), before)
        pairs = groups * len(after.groups) + answers
        counts.append(pairs.bincount(minlength=old * len(after.groups)).view(old, -1))
    return (counts[1] - counts[0]).fill_diagonal_(0), counts[0].sum(1)
