"""Two versions of a model on the same inputs."""

from collections.abc import Callable, Iterable

import torch
from pydantic import BaseModel

from layerkeep.apps.classifier.folder.manifest import BACKBONE, Manifest, ModelFolder, Version
from layerkeep.apps.classifier.learning.answers import (
    Answer,
    answers_for,
    answers_to,
    described,
    feature_batches,
)
from layerkeep.apps.classifier.learning.evaluation import labels_in
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.data.examples import Examples
from layerkeep.system.errors import LayerkeepError, warn
from layerkeep.system.user_text import listing


class ChangedAnswer(BaseModel):
    row: int
    input: str
    labels: list[str] | None
    before: list[str]
    after: list[str]
    effect: str | None
    """"broken", "fixed" or "still wrong"; None without labels."""


class ClassChange(BaseModel):
    samples: int
    before: float
    after: float


class VersionComparison(BaseModel):
    """Classes have the names that they have in the later version."""

    versions: tuple[int, int]
    samples: int
    accuracy: tuple[float, float] | None
    fixed: int
    broken: int
    by_class: dict[str, ClassChange]
    changed: list[ChangedAnswer]

    @property
    def verdict(self) -> list[str]:
        first, second = self.versions
        lines = [f"{len(self.changed)} of {self.samples} answers changed from version {first} to {second}."]
        if self.accuracy:
            lines.append(
                f"Accuracy went from {self.accuracy[0]:.1%} to {self.accuracy[1]:.1%}: "
                f"{self.fixed} fixed, {self.broken} broken."
            )
        return lines


def chosen_versions(folder: ModelFolder, numbers: list[int]) -> tuple[Version, Version]:
    """The current version stands in for the second, and the one that it came from for the first."""
    if len(numbers) > 2:
        raise LayerkeepError(f"Got {len(numbers)} versions to compare. Give at most two.")
    second = folder.version(numbers[1] if len(numbers) == 2 else None)
    if not numbers and second.parent is None:
        raise LayerkeepError(f"{folder.path} is at its first version. Name two versions to compare.")
    return folder.version(numbers[0] if numbers else second.parent), second


def compare_versions(
    manifest: Manifest,
    versions: tuple[Version, Version],
    models: tuple[NamedClassifier, NamedClassifier],
    examples: Examples,
    progress: Callable[[int], None],
) -> VersionComparison:
    earlier, later = sorted(versions, key=lambda version: version.number)
    truth = [] if examples.labels is None else list(map(list, labels_in(manifest, later, examples)))
    known = {name for model in models for name in model.classes}
    if unknown := sorted({name for own in truth for name in own} - known):
        warn(f"Neither version knows these classes, whose samples count as mistakes: {listing(unknown)}.")
    since = [version for version in manifest.lineage(later) if version not in manifest.lineage(earlier)]

    def in_later_names(names: Iterable[str]) -> list[str]:
        for version in since:
            names = [version.account.renamed.get(name) or name for name in names]
        return sorted(set(names))

    before, after = (
        [
            in_later_names(answer.classes) if version is earlier else sorted(answer.classes)
            for answer in answers
        ]
        for version, answers in zip(versions, _answers(versions, models, examples, progress), strict=True)
    )
    changed = []
    for row, (old, new) in enumerate(zip(before, after, strict=True)):
        if old != new:
            own = truth[row] if truth else None
            effect = (
                None if own is None else "broken" if old == own else "fixed" if new == own else "still wrong"
            )
            shown = described(examples, row)
            changed.append(
                ChangedAnswer(row=row, input=shown, labels=own, before=old, after=new, effect=effect)
            )
    changed.sort(key=lambda change: change.effect or "")
    right = torch.tensor(
        [[old == own, new == own] for old, new, own in zip(before, after, truth, strict=False)]
    )
    rows: dict[str, list[int]] = {}
    for row, own in enumerate(truth):
        for name in own:
            rows.setdefault(name, []).append(row)
    by_class = {}
    for name, members in sorted(rows.items()):
        shares = [sum(name in answers[row] for row in members) / len(members) for answers in (before, after)]
        by_class[name] = ClassChange(samples=len(members), before=shares[0], after=shares[1])
    return VersionComparison(
        versions=(versions[0].number, versions[1].number),
        samples=examples.count,
        accuracy=tuple(right.double().mean(0).tolist()) if truth else None,
        fixed=sum(change.effect == "fixed" for change in changed),
        broken=sum(change.effect == "broken" for change in changed),
        by_class=by_class,
        changed=changed,
    )


def _answers(
    versions: tuple[Version, Version],
    models: tuple[NamedClassifier, NamedClassifier],
    examples: Examples,
    progress: Callable[[int], None],
) -> list[list[Answer]]:
    """A backbone that the versions share runs once."""
    first, second = ({name for name in each.shared if f"/{BACKBONE}/" in name} for each in versions)
    if not first or first != second or models[0].bits != models[1].bits:
        return [answers_for(model, examples, progress) for model in models]
    found: list[list[Answer]] = [[], []]
    for features in feature_batches(models[0], examples):
        for answers, model in zip(found, models, strict=True):
            answers += answers_to(model, features)
        progress(len(found[0]))
    return found
