"""A version measured on labelled data: overall, by class, by update, and mistake by mistake."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Collection

from pydantic import BaseModel

from layerkeep.apps.classifier.folder.manifest import Manifest, ModelFolder, Version
from layerkeep.apps.classifier.learning.answers import answers_to, described, least_familiarity
from layerkeep.apps.classifier.learning.embedding import placed
from layerkeep.apps.classifier.learning.knowledge_files import load_knowledge
from layerkeep.apps.classifier.learning.reading import read_through
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.data.examples import Examples
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.user_text import listing

_log = logging.getLogger(__name__)
_ANSWERED_AT_ONCE = 1024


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
    learned_samples: int
    """Those that the model has learned, and so is all but sure to get right."""
    unseen_accuracy: float | None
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
        if self.learned_samples:
            others = "" if self.unseen_accuracy is None else f" On the others: {self.unseen_accuracy:.1%}."
            lines.append(f"It has learned {self.learned_samples} of them, which flatters it.{others}")
        if self.unknown_classes and self.known_accuracy is not None:
            lines.append(f"On the classes that it knows: {self.known_accuracy:.1%}.")
        for kind, share in self.rejected or ():
            if share is not None:
                lines.append(f"It turned away {share:.1%} of the samples of {kind} classes.")
        return lines

    def reaches(self, minimum: float) -> bool:
        """Only samples that the model has not learned can show that."""
        if 2 * self.learned_samples > self.samples:
            raise LayerkeepError(
                f"The model has learned {self.learned_samples} of these {self.samples} samples, so they "
                "cannot show that it reaches --min-accuracy. Give samples that it has never learned."
            )
        return (self.unseen_accuracy or 0) >= minimum


def labels_in(manifest: Manifest, version: Version, examples: Examples) -> list[tuple[str, ...]]:
    """In the version's names, so that a set of checks outlives a renaming or a merge."""
    labels, former = examples.label_sets(), manifest.former_names(version)
    if outdated := sorted(former.keys() & {name for own in labels for name in own}):
        _log.info("Counting %s.", listing([f"{name!r} as {former[name]!r}" for name in outdated], 3))
    return [tuple(sorted({former.get(name, name) for name in own})) for own in labels]


def evaluate_on(
    model: NamedClassifier,
    folder: ModelFolder,
    version: Version,
    examples: Examples,
    progress: Callable[[int], None],
    reject: float | None = None,
) -> Evaluation:
    manifest, least = folder.manifest, least_familiarity(model, reject)
    labels, taught = labels_in(manifest, version, examples), manifest.first_taught(version)
    reading = read_through(model, examples, lambda _stage, done, *_: progress(done))
    batches = reading.features.split(_ANSWERED_AT_ONCE)
    answers = [each for rows in batches for each in answers_to(model, placed(model, rows), least=least)]
    knowledge, _ = load_knowledge(folder.verified(version), model.classes)
    is_learned = knowledge.have_been_learned(reading.fingerprints) | (reading.checksum in knowledge.checksums)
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
    unseen = list(itertools.compress(is_right, (~is_learned).tolist()))
    return Evaluation(
        samples=examples.count,
        accuracy=sum(is_right) / examples.count,
        known_accuracy=share(is_right, True),
        learned_samples=examples.count - len(unseen),
        unseen_accuracy=sum(unseen) / len(unseen) if unseen else None,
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
