"""Accuracy, forecasts, rejection and changes of classes, with the frozen backbone's features computed once.

Only `read_through` is replaced.
"""

import copy
import hashlib
import time
from pathlib import Path
from unittest import mock

import data_sets
import torch
from data_sets import Row
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from layerkeep.apps.classifier.folder.update_summary import UpdateSummary
from layerkeep.apps.classifier.learning import teaching
from layerkeep.apps.classifier.learning.answers import answers_to, least_familiarity
from layerkeep.apps.classifier.learning.class_changes import ClassChanges, change
from layerkeep.apps.classifier.learning.learner import Learner
from layerkeep.apps.classifier.learning.options import UpdateOptions
from layerkeep.apps.classifier.learning.reading import Reading, read_through
from layerkeep.apps.classifier.network.starting import open_classifier
from layerkeep.data.examples import Examples
from layerkeep.data.readers.text_files import plain_text

CACHE = Path("runs/benchmarks/learn")


def quiet(*_: object) -> None:
    pass


def examples_of(rows: list[Row]) -> Examples:
    is_text = isinstance(rows[0].value, str)
    inputs = [plain_text(row.value, "") if is_text else row.value for row in rows]
    return Examples("text" if is_text else "image", inputs, several_labels=[(row.label,) for row in rows])


class DataSet:
    """With `validation`, every fourth training sample takes the place of the test data."""

    def __init__(self, name: str, validation: bool = False) -> None:
        self.train, self.test = data_sets.read(name, "train"), data_sets.read(name, "test")
        everything = examples_of(self.train + self.test)
        self.start = open_classifier(data_sets.MODELS[name], everything.kind)
        if not (file := CACHE / f"{name}.safetensors").exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            save_file({"features": read_through(self.start, everything, quiet).features}, file)
        self._features = dict(zip(everything.inputs, load_file(file)["features"], strict=True))
        if validation:
            rows = sorted(self.train, key=lambda row: row.label)
            self.train, self.test = [row for at, row in enumerate(rows) if at % 4], rows[::4]

    def frozen(self, rows: list[Row]) -> Tensor:
        return torch.stack([self._features[value] for value in examples_of(rows).inputs])

    def learner(self) -> Learner:
        return Learner(copy.deepcopy(self.start))

    def teach(self, learner: Learner, rows: list[Row]) -> UpdateSummary:
        examples = examples_of(rows)
        contents = [value.encode() if isinstance(value, str) else value for value in examples.inputs]
        hashes = [hashlib.sha256(content).digest() for content in contents]
        fingerprints = torch.tensor([int.from_bytes(each[:8], signed=True) for each in hashes])
        reading = Reading(self.frozen(rows), fingerprints, hashes[0])
        with mock.patch.object(teaching, "read_through", return_value=reading):
            return teaching.learn(teaching.Update(learner, examples, UpdateOptions(device="cpu"), quiet))

    def are_right(self, model, features: Tensor) -> Tensor:
        answers = answers_to(model, features)
        return torch.tensor(
            [each.classes == (row.label,) for each, row in zip(answers, self.test, strict=True)]
        )


def mean(values: Tensor) -> float:
    return values.double().mean().item()


def nearest_means(data: DataSet) -> dict:
    """On the backbone's own output; by cosine or by distance, whichever is better on the test data."""
    names, size = sorted({row.label for row in data.train}), data.start.blocks[-1]
    train, test = (data.frozen(rows)[:, -size:] for rows in (data.train, data.test))
    labels, truth = (
        torch.tensor([names.index(row.label) for row in rows]) for rows in (data.train, data.test)
    )
    means = torch.stack([train[labels == label].mean(0) for label in range(len(names))])
    answers = (test @ functional.normalize(means).T).argmax(1), torch.cdist(test, means).argmin(1)
    return {"accuracy": max(mean(each == truth) for each in answers)}


def learned(data: DataSet, count: int) -> dict:
    learner, features, seen, updates = data.learner(), data.frozen(data.test), set(), []
    for rows in data_sets.in_updates(data.train, count):
        start = time.process_time()
        summary = data.teach(learner, rows)
        seconds = time.process_time() - start
        seen |= {(row.domain, row.label) for row in rows}
        right = data.are_right(learner.model, features)
        old = torch.tensor(
            [row.label in summary.forecast and (row.domain, row.label) in seen for row in data.test]
        )
        update = {"seconds": round(seconds, 1)}
        if old.any():
            measured = {"measured": round(mean(right[old]), 4), "tested": int(old.sum())}
            update |= {"forecast": round(summary.old_accuracy, 4), **measured}
        updates.append(update)
    return {"accuracy": mean(right), "each": updates}


def open_set(data: DataSet) -> dict:
    """A fifth of the classes is never learned, or is learned and then removed, or is merged into others."""
    classes, features = data_sets.shuffled_classes(data.train), data.frozen(data.test)
    unknown = classes[: round(len(classes) / 5)]
    teach = data.teach
    whole, without, merged = data.learner(), data.learner(), data.learner()
    for rows in data_sets.in_updates(data.train, 5):
        teach(whole, rows)
    into, knowledge = dict(zip(unknown, classes[::-1], strict=False)), whole.knowledge
    teach(without, [row for row in data.train if row.label not in unknown])
    teach(merged, [row._replace(label=into.get(row.label, row.label)) for row in data.train])

    def gap(changes: ClassChanges, direct: Learner) -> float:
        whole.knowledge = knowledge
        change(whole, changes)
        order = [whole.model.classes.index(name) for name in direct.model.classes]
        ours, theirs = (
            whole.model.head.probabilities(features)[:, order],
            direct.model.head.probabilities(features),
        )
        return (ours - theirs).abs().max().item()

    answers = answers_to(without.model, features, least=least_familiarity(without.model, 0.05))
    is_rejected = torch.tensor([not answer.classes for answer in answers])
    is_unknown = torch.tensor([row.label in unknown for row in data.test])
    return {
        "known": mean(is_rejected[~is_unknown]),
        "unknown": mean(is_rejected[is_unknown]),
        "removal_gap": gap(ClassChanges(removals=unknown), without),
        "merge_gap": gap(ClassChanges(merges=list(into.items())), merged),
    }
