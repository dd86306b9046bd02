"""Taking over the classes of a user's own classifier, whose predictions stay as they are."""

import time
from dataclasses import replace

import torch

from layerkeep.apps.classifier.folder.update_summary import UpdateSummary
from layerkeep.apps.classifier.heads.discriminant import inherit
from layerkeep.apps.classifier.heads.moments import Moments
from layerkeep.apps.classifier.heads.statistics import Labels, Statistics
from layerkeep.apps.classifier.learning import safety
from layerkeep.apps.classifier.learning.reading import read_through
from layerkeep.apps.classifier.learning.teaching import Update
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.user_text import quoted_listing


def adopt(update: Update) -> UpdateSummary:
    """The update's examples are the calibration data."""
    learner, model, names = update.learner, update.model, update.examples.named_labels()
    if unknown := sorted(set(names) - set(model.classes)):
        raise LayerkeepError(
            f"The calibration data has {quoted_listing(unknown)}, which the model does not know; its classes "
            f"are {quoted_listing(model.classes)}. Give samples of those, under the same names."
        )
    if len(set(names)) < 2:
        raise LayerkeepError("The calibration data has one class. Give samples of two or more.")
    unmeasured = torch.zeros(sum(model.blocks))
    groups: dict[Labels, Moments] = {(name,): Moments.point(0, unmeasured) for name in model.classes}
    statistics = Statistics(tuple(model.blocks), groups)
    labels = statistics.numbers([(name,) for name in names])
    reading = read_through(model, update.examples, update.progress)
    weight, bias = model.head_weight.cpu(), model.head_bias.cpu()
    pooled = inherit(weight, bias, reading.features, labels)
    if not (pooled.inherited and pooled.inherited.margin > 0):
        raise LayerkeepError(
            "The model's scores are unrelated to the calibration data's labels. Check the labels, and "
            "the order of the classes."
        )
    accuracy = ((reading.features @ weight.T + bias).argmax(1) == labels).double().mean().item()
    learner.knowledge = replace(learner.knowledge, statistics=replace(statistics, pooled=pooled))
    update.remember(labels, reading.checksum)
    return UpdateSummary(
        samples=len(names),
        new_classes=model.classes,
        known_classes=[],
        validation_samples=len(names),
        validation_accuracy=accuracy,
        drift=None,
        moved_layers={},
        kept_samples=len(learner.knowledge.reservoir),
        warnings=list(safety.accuracy_warnings(accuracy, accuracy, len(names), len(set(names)))),
        seconds=time.perf_counter() - update.start,
        backbone="frozen",
    )
