"""A version measured on labelled data: overall, by class, by update, and mistake by mistake."""

import logging
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path

from pydantic import BaseModel

from layerkeep.apps.classifier.folder.manifest import Manifest, Version
from layerkeep.apps.classifier.learning.answers import answers_for, described
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.data.datasets.catalog import DATASET_NAMES
from layerkeep.data.examples import Examples
from layerkeep.data.readers.columns import Columns
from layerkeep.data.readers.sources import leaves_split_open, read_examples, read_test_examples
from layerkeep.system.errors import warn
from layerkeep.system.user_text import listing

_log = logging.getLogger(__name__)


class Score(BaseModel):
    samples: int
    accuracy: float | None


class ClassScore(Score):
    version: int | None
    """The one that first taught the class; None for a class that the model does not know."""


class UpdateScore(Score):
    version: int
    data: str


class ConfusedPair(BaseModel):
    label: str
    predicted: str
    samples: int


class Mistake(BaseModel):
    row: int
    input: str
    labels: list[str]
    predicted: list[str]
    probability: float


class Rejected(BaseModel):
    """The shares turned away, of the samples of known classes and of unknown ones."""

    known: float | None
    unknown: float | None


class Evaluation(Score):
    """A sample is right if it gets exactly its labels, or if its class is unknown and it is rejected."""

    known_accuracy: float | None
    version: int
    by_update: list[UpdateScore]
    by_class: dict[str, ClassScore]
    unknown_classes: list[str]
    precision: dict[str, float | None]
    recall: dict[str, float | None]
    confused: list[ConfusedPair]
    mistakes: list[Mistake]
    """The surest first."""
    rejected: Rejected | None

    @property
    def verdict(self) -> list[str]:
        lines = [f"Accuracy of version {self.version}: {self.accuracy:.1%} of {self.samples} samples."]
        if self.unknown_classes and self.known_accuracy is not None:
            lines.append(f"On the classes that it knows: {self.known_accuracy:.1%}.")
        for kind, share in self.rejected or ():
            if share is not None:
                lines.append(f"It turned away {share:.1%} of the samples of {kind} classes.")
        return lines


def read_checks(
    source: str,
    data_dir: Path | None,
    input_column: str | None,
    label_column: str | None = None,
    label_separator: str | None = None,
) -> Examples:
    """The test split where there is one, since `learn` takes the training split of the same source."""
    if source in DATASET_NAMES:
        _log.info("Using the training split of %s, which `learn` also takes.", source)
    elif test := read_test_examples(source, input_column, label_column, label_separator):
        _log.info("Using the test split of %s.", source)
        return test
    examples = read_examples(source, data_dir, input_column, label_column, label_separator)
    if source not in DATASET_NAMES and leaves_split_open(source, Columns(input_column, label_column)):
        warn(
            f"{source} has no test split beside the one that `learn` takes, so that one is measured. "
            "Name another, as in photos/val or owner/name:validation."
        )
    return examples


def labels_in(manifest: Manifest, version: Version, examples: Examples) -> list[tuple[str, ...]]:
    """In the version's names, so that a set of checks outlives a renaming or a merge."""
    labels, former = examples.label_sets(), manifest.former_names(version)
    if outdated := sorted(former.keys() & {name for own in labels for name in own}):
        _log.info("Counting %s.", listing([f"{name!r} as {former[name]!r}" for name in outdated], 3))
    return [tuple(sorted({former.get(name, name) for name in own})) for own in labels]


def evaluate_on(
    model: NamedClassifier,
    manifest: Manifest,
    version: Version,
    examples: Examples,
    progress: Callable[[int], None],
    reject: float | None = None,
) -> Evaluation:
    labels, taught = labels_in(manifest, version, examples), manifest.first_taught(version)
    answers = answers_for(model, examples, progress, reject=reject)
    seen, given, found, confused = Counter[str](), Counter[str](), Counter[str](), Counter[tuple[str, str]]()
    is_known, is_right = [not taught.keys().isdisjoint(own) for own in labels], []
    for own, answer, known in zip(labels, answers, is_known, strict=True):
        missed, extra = set(own) - set(answer.classes), set(answer.classes) - set(own)
        seen.update(own)
        given.update(answer.classes)
        found.update(set(own) - missed)
        confused.update((label, name) for label in sorted(missed) for name in sorted(extra))
        is_right.append(not extra and not (missed and known))

    def score(classes: Collection[str]) -> Score:
        samples = sum(seen[name] for name in classes)
        return Score(
            samples=samples, accuracy=sum(found[name] for name in classes) / samples if samples else None
        )

    def share(flags: list[bool], known: bool) -> float | None:
        own = [flag for flag, kind in zip(flags, is_known, strict=True) if kind == known]
        return sum(own) / len(own) if own else None

    unknown, is_rejected = sorted(seen.keys() - taught.keys()), [not answer.classes for answer in answers]
    names = [name for name in (*model.classes, *unknown) if name in seen]
    mistakes = [
        Mistake(
            row=row,
            input=described(examples, row),
            labels=list(labels[row]),
            predicted=list(answer.classes),
            probability=answer.probability,
        )
        for row, answer in enumerate(answers)
        if not is_right[row]
    ]
    return Evaluation(
        samples=examples.count,
        accuracy=sum(is_right) / examples.count,
        known_accuracy=share(is_right, True),
        version=version.number,
        by_update=[
            UpdateScore(**dict(score(classes)), version=each.number, data=each.data)
            for each in manifest.lineage(version)
            if (classes := [name for name, number in taught.items() if number == each.number])
        ],
        by_class={name: ClassScore(**dict(score([name])), version=taught.get(name)) for name in names},
        unknown_classes=unknown,
        precision={name: found[name] / given[name] if given[name] else None for name in names},
        recall={name: found[name] / seen[name] for name in names},
        confused=[
            ConfusedPair(label=a, predicted=b, samples=count) for (a, b), count in confused.most_common()
        ],
        mistakes=sorted(mistakes, key=lambda mistake: (not mistake.predicted, -mistake.probability)),
        rejected=Rejected(known=share(is_rejected, True), unknown=share(is_rejected, False))
        if reject
        else None,
    )
