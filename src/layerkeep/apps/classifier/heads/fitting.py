"""From statistics to a head, by cross-validation on stand-ins for the samples.

Nothing but the statistics decides the head, so it is the same after any history that leads to them.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from layerkeep.apps.classifier.heads.discriminant import (
    SAMPLES_A_ROW_IS_WORTH,
    SHRINKAGE,
    discriminant,
    fitted_scale,
)
from layerkeep.apps.classifier.heads.head import Head, directions, familiarity
from layerkeep.apps.classifier.heads.quadratic import Gaussians
from layerkeep.apps.classifier.heads.statistics import Statistics

_SHRINKAGES = (0.5, 2.0, 8.0)
_USUAL_SCALE = 0.1
_FOLDS = 8
_STAND_INS_IN_ALL = 4096
_QUANTILES = 201


class Setting(NamedTuple):
    shrinkage: float = SHRINKAGE
    scale: float = _USUAL_SCALE


@dataclass(frozen=True)
class CrossValidation:
    """How stand-ins fare when they are left out of the statistics.

    They are scored by the linear head. Each mixes all samples of its class, so the class's own axes
    would explain it far better than they do an unseen sample.
    """

    setting: Setting
    groups: Tensor
    """Each stand-in's own."""
    scores: Tensor
    familiarity: Tensor


def fitted_head(statistics: Statistics, checked: CrossValidation) -> Head:
    """The whole head of a classifier."""
    head = row_head(statistics, checked.setting)
    thresholds = None
    if len(checked.groups):
        # Known inputs come from each group as often as its samples did.
        weights = (statistics.counts.clamp(min=1) / checked.groups.bincount(minlength=len(head.bias)))[
            checked.groups
        ]
        values, order = checked.familiarity.sort()
        below = weights[order].cumsum(0) / weights.sum()
        thresholds = values[
            torch.searchsorted(below, torch.linspace(0, 1, _QUANTILES)).clamp(max=len(values) - 1)
        ]
    return head._replace(
        members=statistics.members if statistics.has_several_labels else None,
        centres=directions(statistics.means_and_offsets[0], statistics.blocks[-1]),
        thresholds=thresholds,
    )


def row_head(statistics: Statistics, setting: Setting, linear: bool = False) -> Head:
    """A score for each group. It is linear anyway where some classes' own scatter is not known."""
    means, offsets = statistics.means_and_offsets
    if pooled := statistics.pooled:
        weight, bias = discriminant(means, statistics.covariance)
        head = Head((pooled.scale * weight).float(), (pooled.scale * (bias + offsets)).float())
    else:
        shared = Gaussians(
            means, statistics.scatter, statistics.freedom, statistics.blocks, setting.shrinkage
        )
        groups = list(statistics.groups.values())
        head = shared.linear(setting.scale) if linear else shared.quadratic(groups, setting.scale)
    if statistics.has_several_labels:
        # Classes are equally likely, but a rare combination of them is not as likely as a common one.
        return head._replace(bias=head.bias + statistics.counts.clamp(min=1).log().float())
    return head


def cross_validate(statistics: Statistics) -> CrossValidation:
    shrinkages = (SHRINKAGE,) if statistics.pooled else _SHRINKAGES
    folds = []
    for rows, groups, means, scatter, freedom in _folds(
        statistics, range(len(statistics.groups)), statistics
    ):
        heads = [Gaussians(means, scatter, freedom, statistics.blocks, each).linear() for each in shrinkages]
        familiar = familiarity(rows, directions(means, statistics.blocks[-1]))
        folds.append((groups, familiar, *(head.scores(rows) for head in heads)))
    if not folds:
        none = torch.zeros(0)
        return CrossValidation(Setting(), none.long(), none.view(0, len(statistics.groups)), none)
    groups, familiar, *candidates = map(torch.cat, zip(*folds, strict=True))
    scales = [fitted_scale(scores, groups) for scores in candidates]
    losses = [
        functional.cross_entropy(scale * each, groups) for scale, each in zip(scales, candidates, strict=True)
    ]
    best = int(torch.stack(losses).argmin())
    return CrossValidation(Setting(shrinkages[best], scales[best]), groups, candidates[best], familiar)


def answers_without(
    statistics: Statistics, setting: Setting, chosen: Collection[int], source: Statistics | None = None
) -> tuple[Tensor, Tensor]:
    """The stand-ins' groups and answers when only the `chosen` groups leave any out, as in an update.

    With a `source` from before some samples were added, they stand in for its samples alone.
    """
    found = [(torch.zeros(0, dtype=torch.int64),) * 2]
    for rows, groups, means, scatter, freedom in _folds(statistics, chosen, source or statistics):
        head = Gaussians(means, scatter, freedom, statistics.blocks, setting.shrinkage).linear()
        found.append((groups, head.scores(rows).argmax(1)))
    groups, answers = map(torch.cat, zip(*found, strict=True))
    return groups, answers


def _folds(
    statistics: Statistics, chosen: Collection[int], source: Statistics
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor, int]]:
    """Stand-ins and their groups, with the means, the scatter and its freedom that are left without them."""
    moments, all_means = list(statistics.groups.values()), statistics.means_and_offsets[0]
    origins = list(source.groups.values())
    most = max(1, min(256, _STAND_INS_IN_ALL // len(origins)))
    drawn, parts = _drawn_stand_ins(source, most) if source.pooled else None, {}
    for group in chosen:
        each = origins[group]
        if drawn is not None and not each.is_whole:
            parts[group] = [drawn[group]]
        elif each.freedom:
            parts[group] = list(each.stand_ins(most).split(-(-each.count // _FOLDS)))
    for fold in range(max(map(len, parts.values()), default=0)):
        held = {group: own[fold] for group, own in parts.items() if fold < len(own)}
        means, lost, freedom = all_means.clone(), [all_means[:0]], statistics.freedom
        for group, rows in held.items():
            if origins[group].is_whole:
                mean, removed = moments[group].leaving(rows)
                means[group] += mean - moments[group].mean
                lost.append(removed)
                freedom -= len(rows)
        groups = torch.cat([torch.full((len(rows),), group) for group, rows in held.items()])
        removed = torch.cat(lost)
        yield (
            torch.cat(list(held.values())).float(),
            groups,
            means,
            statistics.scatter - removed.T @ removed,
            freedom,
        )


def _drawn_stand_ins(statistics: Statistics, count: int) -> Tensor:
    """[groups, count, features], for groups whose own scatter is not known.

    The covariance is not the shrunk one, whose samples would all lie equally far from their mean. A mean of
    n samples is off by 1/n of that covariance, which also makes it longer than the true one.
    """
    means, samples = statistics.means_and_offsets[0][:, None], statistics.counts.clone()
    if statistics.pooled and statistics.pooled.inherited:
        samples[statistics.pooled.inherited.places] += SAMPLES_A_ROW_IS_WORTH
    error = 1 / samples.clamp(min=1)[:, None, None]
    covariance = statistics.scatter / max(statistics.freedom, 1) + 1e-3 * statistics.covariance
    excess = error * covariance.trace() / means.square().sum(2, keepdim=True)
    noise = torch.randn(len(means), count, len(covariance), generator=torch.Generator().manual_seed(0))
    spread: Tensor = noise.double() @ torch.linalg.cholesky(covariance).T
    return means * (1 - excess).clamp(min=0) + (1 + error).sqrt() * spread
