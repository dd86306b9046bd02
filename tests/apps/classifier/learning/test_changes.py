"""Renaming, merging, removing and correcting give the model that the right data would have given."""

from dataclasses import replace

import pytest
import torch
from tiny_model_folders import FIXTURES, probes, rows_of

from layerkeep import LayerkeepError
from layerkeep.apps.classifier.folder.manifest import ModelFolder
from layerkeep.apps.classifier.learning.class_changes import ClassChanges, change
from layerkeep.apps.classifier.learning.correcting import correct
from layerkeep.apps.classifier.learning.learner import Learner

COLOURS = ["red", "green", "blue", "white"]


def assert_same_model(found, expected):
    found, expected = found.model, expected.model
    assert sorted(found.classes) == sorted(expected.classes)
    order = [found.classes.index(name) for name in expected.classes]
    with torch.no_grad():
        features = found.features(found.encoder(probes("image")))
    features = (features[:, None] + features).flatten(0, 1) / 2  # between the classes, where heads differ
    ours, theirs = found.head.probabilities(features)[:, order], expected.head.probabilities(features)
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)
    torch.testing.assert_close(found.head.thresholds, expected.head.thresholds, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "labels"),
    [
        (ClassChanges(), {}),
        (ClassChanges(removals=["green"]), {"green": None}),
        (ClassChanges(merges=[("blue", "red")]), {"blue": "red"}),
        (ClassChanges(renames=[("red", "blue"), ("blue", " red")]), {"red": "blue", "blue": "red"}),
        (
            ClassChanges([("red", "warm")], [("white", "red")], ["blue"]),
            {"red": "warm", "white": "warm", "blue": None},
        ),
    ],
)
def test_changed_classes_are_as_if_they_had_been_learned_so_at_once(untaught, teach, changes, labels):
    changed, direct = untaught(), untaught()
    teach(changed, COLOURS[:2])
    teach(changed, COLOURS[2:])
    assert change(changed, changes).renamed == labels
    teach(direct, {colour: name for colour in COLOURS if (name := labels.get(colour, colour))})
    assert_same_model(changed, direct)


def test_changes_reach_the_samples_that_have_several_labels(untaught, teach):
    changed, direct = untaught(), untaught()
    teach(changed, {"red": "a", "green": "a;b", "blue": "b;c", "white": "c", "black": "d"})
    assert changed.model.classes == ["a", "b", "c", "d"]
    change(changed, ClassChanges(merges=[("d", "a")], removals=["c"]))
    teach(direct, {"red": "a", "green": "a;b", "blue": "b", "black": "a"})
    assert_same_model(changed, direct)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (ClassChanges(removals=["gren"]), "Did you mean 'green'"),
        (ClassChanges(removals=["red", "green"]), "fewer than two"),
        (ClassChanges(renames=[("red", "green")]), "use --merge"),
        (ClassChanges(renames=[("red", "x"), ("green", "x")]), "use --merge"),
        (ClassChanges(renames=[("red", " ")]), "needs a name"),
        (ClassChanges(merges=[("red", "pink")]), "Unknown class 'pink'"),
        (ClassChanges(merges=[("red", "red")]), "itself merged"),
        (ClassChanges(merges=[("red", "green")], removals=["red"]), "changed twice"),
    ],
)
def test_an_impossible_change_is_refused(learner, teach, changes, message):
    teach(learner, COLOURS[:3], each=2)
    with pytest.raises(LayerkeepError, match=message):
        change(learner, changes)


def test_a_former_name_that_comes_again_is_pointed_out(learner, teach):
    teach(learner, COLOURS[:2])
    change(learner, ClassChanges(renames=[("red", "pink")]))
    change(learner, ClassChanges(renames=[("pink", "rose")]))
    assert "'red' became 'rose'" in " ".join(teach(learner, ["red"]).warnings)


def test_the_data_of_a_removed_class_does_not_count_twice_when_it_comes_again(learner, teach):
    teach(learner, COLOURS[:2])
    teach(learner, ["blue"])
    change(learner, ClassChanges(removals=["blue"]))
    assert teach(learner, ["blue"]).warnings == []


def test_classes_of_format_1_change_too_and_a_removal_says_what_stays():
    learner = Learner.load(ModelFolder(FIXTURES / "model-format-1" / "text"))
    summary = change(learner, ClassChanges([("red", "rose")], [("white", "blue")], ["green"]))
    assert "'green' stays in the covariance" in summary.warnings[0]
    model = learner.model
    answers = [model.classes[place] for place in model(model.encoder(probes("text"))).argmax(1)]
    assert [answers[0], *answers[2:4]] == ["rose", "blue", "blue"]
    assert set(learner.knowledge.reservoir.labels.tolist()) <= {0, 1}


def test_corrected_samples_are_as_if_they_had_been_right_from_the_start(untaught, teach):
    corrected, direct, right = untaught(), untaught(), rows_of("image", COLOURS[:3])
    wrong = [("green",)] * 3 + [("rde",)] * 2 + list(right.several_labels[5:])
    teach(corrected, replace(right, several_labels=wrong), replay=30)
    summary = teach(corrected, ["red"], step=correct)
    assert (summary.corrected, summary.samples, summary.renamed) == (5, 10, {"rde": None})
    teach(direct, right, replay=30)
    assert_same_model(corrected, direct)
    assert corrected.knowledge.reservoir.labels.equal(direct.knowledge.reservoir.labels)
    with pytest.raises(LayerkeepError, match="already has that label"):
        teach(corrected, ["red"], step=correct)


def test_only_a_sample_that_this_backbone_read_can_be_corrected(learner, teach):
    teach(learner, COLOURS[:2])
    with pytest.raises(LayerkeepError, match="does not recognise 2 of the samples, from sample 11 on"):
        teach(learner, {"red": "green"}, each=12, step=correct)
    teach(learner, ["blue"], epochs=1)
    assert teach(learner, {"blue": "sea"}, each=4, step=correct).new_classes == ["sea"]
    with pytest.raises(LayerkeepError, match="has not been trained since"):
        teach(learner, {"red": "green"}, step=correct)
