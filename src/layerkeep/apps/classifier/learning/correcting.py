"""Moving samples that were learned under a wrong label to the right one."""

from collections import defaultdict
from dataclasses import replace

import torch

from layerkeep.apps.classifier.folder.update_summary import UpdateSummary
from layerkeep.apps.classifier.heads.statistics import Labels
from layerkeep.apps.classifier.learning.knowledge import Knowledge
from layerkeep.apps.classifier.learning.reading import read_through
from layerkeep.apps.classifier.learning.summaries import summary_of
from layerkeep.apps.classifier.learning.teaching import Update
from layerkeep.data.examples import Examples
from layerkeep.system.errors import LayerkeepError


def correct(update: Update) -> UpdateSummary:
    """The update's examples are samples that were learned, now with their right labels."""
    learner, examples, knowledge = update.learner, update.examples, update.learner.knowledge
    reading, old = read_through(update.model, examples, update.progress), knowledge.statistics.classes
    rows, wrong = _mislabelled(knowledge, examples, reading.fingerprints.tolist())
    labels = examples.label_sets()
    features, right = reading.features[rows], [labels[row] for row in rows]
    statistics = knowledge.statistics.without(features, wrong).adding(features, right)

    fingerprints = {group: list(own) for group, own in knowledge.fingerprints.items()}
    for fingerprint, group in zip(reading.fingerprints[rows].tolist(), wrong, strict=True):
        fingerprints[group].remove(fingerprint)
    reservoir = knowledge.reservoir
    for row, number in zip(rows, statistics.numbers(right), strict=True) if len(reservoir) else ():
        is_same = (reservoir.inputs == update.model.encoder([examples.read(row)])).flatten(1).all(1)
        reservoir = reservoir.labelled(torch.where(is_same, number, reservoir.labels))
    knowledge = replace(knowledge, statistics=statistics, fingerprints=fingerprints, reservoir=reservoir)

    inherited = (
        statistics.pooled.inherited.places if statistics.pooled and statistics.pooled.inherited else ()
    )
    emptied: dict[Labels, Labels] = {
        group: ()
        for place, (group, moments) in enumerate(statistics.groups.items())
        if not moments.count and place not in inherited
    }
    learner.knowledge = knowledge.recognising(reading.fingerprints[rows], right).relabelled(emptied)
    checked = learner.refit(learner.knowledge.statistics)
    gone = set(old) - set(learner.model.classes)
    return summary_of(
        learner.knowledge,
        checked,
        [name for name in old if name not in gone],
        {name for group in (*wrong, *right) for name in group},
        update.start,
        samples=examples.count,
        corrected=len(rows),
        renamed=dict.fromkeys(sorted(gone)),
    )


def _mislabelled(
    knowledge: Knowledge, examples: Examples, fingerprints: list[int]
) -> tuple[list[int], list[Labels]]:
    """A row of the examples for each learned copy of it that has to move, and the labels that it had."""
    learned, given = defaultdict[int, list[Labels]](list), defaultdict[int, dict[Labels, int]](dict)
    for group, own in knowledge.fingerprints.items():
        for fingerprint in own:
            learned[fingerprint].append(group)
    if unknown := [row for row, fingerprint in enumerate(fingerprints) if fingerprint not in learned]:
        raise LayerkeepError(
            f"The model does not recognise {len(unknown)} of the samples, from {examples.place(unknown[0])} "
            "on. A sample can be corrected if it is exactly as it was learned, if that was not in format 1, "
            "and if the backbone has not been trained since. Leave the others out, or roll back."
        )
    for row, (fingerprint, group) in enumerate(zip(fingerprints, examples.label_sets(), strict=True)):
        given[fingerprint].setdefault(group, row)
    rows, wrong = [], []
    for fingerprint, targets in given.items():
        first, *others = targets.values()
        moving = [group for group in learned[fingerprint] if group not in targets]
        if moving and others:
            raise LayerkeepError(
                f"{examples.place(first)} and {examples.place(others[0])} are one sample with two labels. "
                "Keep one."
            )
        rows += [first] * len(moving)
        wrong += moving
    if not rows:
        raise LayerkeepError("Every sample already has that label in the model. Give the right labels.")
    return rows, wrong
