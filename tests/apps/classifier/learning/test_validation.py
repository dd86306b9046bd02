"""Held-out samples are unseen, and an update that contradicts the earlier ones is noticed."""

import pytest
import torch

from layerkeep.apps.classifier.heads.fitting import Setting
from layerkeep.apps.classifier.heads.statistics import Statistics
from layerkeep.apps.classifier.learning.knowledge import Knowledge
from layerkeep.apps.classifier.learning.reading import Reading
from layerkeep.apps.classifier.learning.safety import contradiction_warnings, harm_warnings
from layerkeep.apps.classifier.learning.validation import NewData

SIZE = 128


def validated(features, labels, fingerprints, knowledge=None):
    knowledge = knowledge or Knowledge(Statistics((SIZE,)))
    data = NewData.dealt(knowledge, labels, Reading(features, fingerprints, b""), seed=0)
    answers = data.answers(features, Setting())
    return data.accuracy(answers), int((answers >= 0).sum())


@pytest.mark.parametrize("noise", [0, 0.1], ids=["copies", "near copies"])
@pytest.mark.parametrize(("distinct", "copies"), [(60, 8), (10, 50), (5, 50)])
def test_copies_do_not_make_random_labels_look_learnable(distinct, copies, noise):
    rows = torch.arange(distinct).repeat(copies)
    features = torch.randn(distinct, SIZE)[rows] + noise * torch.randn(len(rows), SIZE) * (distinct > 5)
    fingerprints = torch.arange(len(rows)) if noise else rows
    accuracy, _ = validated(features, [(str(row % 5),) for row in rows.tolist()], fingerprints)
    assert accuracy is None or accuracy < 0.4


def test_copies_count_once_and_do_not_hide_real_skill():
    rows = torch.arange(40).repeat(3)
    features = torch.randn(40, SIZE)[rows] + 2 * (rows % 2)[:, None]
    assert validated(features, [(str(row % 2),) for row in rows.tolist()], rows) == (1, 40)


def test_a_sample_of_an_earlier_update_is_not_held_out_even_after_training():
    features, labels, fingerprints = torch.randn(20, SIZE), [("a",), ("b",)] * 10, torch.arange(20)
    earlier = Knowledge(Statistics((SIZE,)).adding(features[:8], labels[:8]))
    earlier = earlier.recognising(fingerprints[:8], labels[:8])
    for knowledge in (earlier, earlier.after_training().renamed({"a": "c"})):
        assert validated(features, labels, fingerprints, knowledge)[1] == 12


def objections(update, each):
    """After 20 samples of each of four topics. `update` gives the labels of each topic's new samples."""
    centres = 0.6 * torch.randn(6, SIZE)

    def adding(statistics, topics, each):
        features = torch.cat([centres[topic] + torch.randn(each, SIZE) for topic, _ in topics])
        return statistics.adding(features, [(name,) for _, name in topics for _ in range(each)])

    before = adding(Statistics((SIZE,)), list(enumerate("abcd")), 20)
    return list(harm_warnings(before, adding(before, update, each), Setting()))


@pytest.mark.parametrize(
    ("update", "each"),
    [
        ([(0, "b"), (1, "a")], 20),
        ([(0, "b"), (1, "a")], 200),
        ([(0, "b"), (1, "c"), (2, "a")], 40),
        ([(0, "new"), (1, "newer")], 100),
        ([(topic, name) for topic in range(4) for name in "abcd"], 100),
    ],
    ids=["swapped", "swapped in many", "shifted", "renamed", "shuffled"],
)
def test_labels_that_contradict_the_earlier_ones_are_objected_to(update, each):
    assert len(objections(update, each)) == 1


@pytest.mark.parametrize("each", [2, 20, 200])
@pytest.mark.parametrize("update", [[(0, "a"), (1, "b")], [(4, "e"), (5, "f")], [(4, "a"), (5, "b")]])
def test_more_samples_new_classes_and_new_styles_are_not(update, each):
    assert objections(update, each) == []


@pytest.mark.parametrize(
    ("names", "style", "count"), [("ab", 0, 0), ("ab", 9, 0), ("ba", 0, 1), ("bb", 0, 0), ("ba", 9, 1)]
)
def test_swapped_labels_are_objected_to_even_beside_far_more_right_ones(names, style, count):
    def samples(names, each):
        return torch.randn(2 * each, SIZE) + torch.arange(2).repeat(each)[:, None], list(zip(names * each))

    knowledge, (features, labels) = (
        Knowledge(Statistics((SIZE,)).adding(*samples("ab", 300))),
        samples(names, 10),
    )
    features[:, :2] += style * torch.tensor([[1, -1], [-1, 1]]).repeat(10, 1)
    data = NewData.dealt(knowledge, labels, Reading(features, torch.arange(20), b""), seed=0)
    assert (
        len(list(contradiction_warnings(data, features, data.answers(features, Setting()), Setting())))
        == count
    )
