import copy

import pytest
import torch
import transformers
from tiny_model_folders import sample

from layerkeep.apps.classifier.learning import safety
from layerkeep.apps.classifier.learning.learner import Learner
from layerkeep.apps.classifier.learning.options import UpdateOptions
from layerkeep.apps.classifier.network.starting import open_classifier
from layerkeep.system.errors import LayerkeepError


def logits(model, colours):
    with torch.no_grad():
        return model(model.encoder([sample(model.kind, colour, n) for colour in colours for n in (12, 13)]))


def named(model, colours):
    return [model.classes[index] for index in logits(model, colours).argmax(1)[::2]]


@pytest.mark.parametrize("learner", ["image", "text"], indirect=True)
def test_an_update_brings_a_new_class_and_a_known_one_in_a_new_style(learner, teach):
    first = teach(learner, {"red": "warm", "green": "plant"}, epochs=2)
    second = teach(learner, {"blue": "sea", "black": "warm"}, epochs=2)
    assert (first.drift, first.new_classes, first.validation_accuracy) == (None, ["plant", "warm"], 1)
    assert (second.new_classes, second.known_classes, second.validation_samples) == (["sea"], ["warm"], 4)
    assert second.drift > 0
    assert named(learner.model, ["red", "green", "blue", "black"]) == ["warm", "plant", "sea", "warm"]
    assert second.kept_samples == 0
    assert not any(name.startswith(("backbone", "model")) for name in second.moved_layers)


def test_by_default_a_later_update_leaves_the_backbone_and_forecasts_the_old_classes(learner, teach):
    before = copy.deepcopy(learner.model.backbone.state_dict())
    assert teach(learner, ["blue", "green"]).forecast == {}
    account = teach(learner, ["red"])
    assert (account.drift, account.moved_layers, account.backbone) == (0, {}, "frozen")
    assert (list(account.forecast), account.old_accuracy, account.warnings) == (["blue", "green"], 1, [])
    torch.testing.assert_close(learner.model.backbone.state_dict(), before, rtol=0, atol=0)


def test_one_sample_of_one_new_class_is_learned_with_warnings(learner, teach):
    teach(learner, ["red", "green"])
    account = teach(learner, ["blue"], each=1)
    assert named(learner.model, ["red", "green", "blue"]) == ["red", "green", "blue"]
    assert account.validation_accuracy is None
    assert [warning.split(" ")[0] for warning in account.warnings] == ["No", "Fewer"]


def test_a_first_update_needs_two_classes(learner, teach):
    with pytest.raises(LayerkeepError, match="only the class 'red'"):
        teach(learner, ["red"])


@pytest.mark.parametrize("first_epochs", [0, 1])
def test_training_is_protected_whether_or_not_the_earlier_update_trained(untaught, teach, first_epochs):
    free, held = untaught(), untaught()
    for learner in (free, held):
        teach(learner, ["red", "green"], epochs=first_epochs)
    free = teach(free, ["blue", "white"], epochs=5)
    held = teach(held, ["blue", "white"], epochs=5, budget=free.drift / 100)
    assert 0 < held.drift <= 1.05 * free.drift / 100
    assert sum(held.moved_layers.values()) < sum(free.moved_layers.values())
    assert held.warnings == []


@pytest.mark.parametrize("learner", ["image", "text"], indirect=True)
def test_data_that_comes_again_is_pointed_out(learner, teach):
    teach(learner, ["red", "green"])
    assert "This data has been learned before" in teach(learner, ["red", "green"]).warnings[0]
    assert "20 of the 30 samples" in teach(learner, ["red", "green", "blue"]).warnings[0]
    assert "10 of them had another label" in teach(learner, {"blue": "red", "white": "white"}).warnings[0]


def test_labels_that_look_like_several_are_pointed_out(learner, teach):
    (warning,) = teach(learner, {"red": "a", "green": "b", "blue": "a | b"}).warnings
    assert "--label-separator '|'" in warning


@pytest.mark.parametrize("settings", [{"replay": 10**20}, {"epochs": -1}, {"budget": 0}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(LayerkeepError, match=f"--{next(iter(settings))} must be"):
        UpdateOptions(**settings)


def test_old_data_under_a_new_name_is_pointed_out(learner, teach):
    teach(learner, ["red", "green"])
    account = teach(learner, {"red": "Red", "blue": "blue"}, each=14)
    *_, spelling, confusion = account.warnings
    assert "'Red' and 'red' are learned as two classes" in spelling
    assert "'red' for 'Red'" in confusion or "'Red' for 'red'" in confusion
    red, green = account.forecast["red"], account.forecast["green"]
    assert (red.rival, green.rival, green.accuracy) == ("Red", None, 1)
    assert red.taken_by_new == pytest.approx(1 - red.accuracy, abs=1e-3) and red.accuracy < 0.7


@pytest.mark.parametrize(
    ("drift", "budget", "count"),
    [(None, None, 0), (0.05, None, 0), (0.15, None, 1), (0.3, 0.5, 0), (0.1, 0.05, 1)],
)
def test_drift_is_unsafe_beyond_the_budget_or_the_usual_limit(drift, budget, count):
    assert len(list(safety.drift_warnings(drift, budget))) == count


@pytest.mark.parametrize(
    ("accuracy", "frozen", "held", "starts"),
    [(0.9, 0.9, 40, []), (0.3, 0.3, 40, ["Only"]), (0.7, 0.9, 40, ["Training"]), (0.75, 1, 4, [])],
)
def test_accuracy_is_unsafe_near_chance_or_well_below_the_frozen_backbones(accuracy, frozen, held, starts):
    assert [each.split(" ")[0] for each in safety.accuracy_warnings(accuracy, frozen, held, 4)] == starts


def test_a_backbone_with_stages_trains_under_protection(teach, tmp_path):
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic"
    )
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path)
    learner = Learner(open_classifier(str(tmp_path), "image"))
    teach(learner, ["red", "green"], each=5)
    assert learner.model.blocks == [4, 8]
    assert teach(learner, ["blue"], each=5, epochs=1).drift > 0
    assert named(learner.model, ["red", "green", "blue"]) == ["red", "green", "blue"]
