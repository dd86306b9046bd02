"""Which head a checkpoint is profiled under."""

import pytest
import torch
import transformers
from tiny_backbones import save_bert

from layerkeep import LayerkeepError, LayerkeepWarning
from layerkeep.data.examples import Examples
from layerkeep.models.head_labels import labels_for_head
from layerkeep.models.sources import open_model


def opened(folder, classes):
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    load(save_bert(folder), id2label=dict(enumerate(["cat", "dog", "fox"]))).save_pretrained(folder)
    return open_model(str(folder), Examples("text", ["w1", "w2"], torch.tensor([0, 1]), classes))


def test_classes_that_the_head_knows_get_its_numbers(tmp_path):
    assert opened(tmp_path, ["dog", "fox"]).labels.tolist() == [1, 2]


def test_a_head_for_other_classes_is_not_scored_on_these(tmp_path):
    with pytest.warns(LayerkeepWarning, match="gets a random one"):
        found = opened(tmp_path, ["billing", "login"])
    assert found.check_fit().logits.shape == (2, 2)


def test_a_head_for_as_many_other_classes_is_drawn_anew(tmp_path):
    with pytest.warns(LayerkeepWarning, match="gets a random one"):
        found = opened(tmp_path, ["billing", "login", "refund"])
    stored = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert not found.model.classifier.weight.allclose(stored.classifier.weight)
    assert found.model.bert.pooler.dense.weight.equal(stored.bert.pooler.dense.weight)


def matched(classes, outputs, names=(), is_published=False, **more):
    """`classes` are each sample's number, or else each sample's name."""
    own = classes if isinstance(classes[0], str) else None
    labels = torch.arange(len(classes)) if own else torch.tensor(classes)
    found = labels_for_head(Examples("text", classes, labels, own, **more), outputs, names, is_published)
    return None if found is None else found.tolist()


MANY = [f"class {place}" for place in range(100)]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((["negative", "positive"], 2, ["POSITIVE", "NEGATIVE"]), [1, 0]),
        ((["cat", "dog"], 4, ["crane", "dog", "crane", "cat"]), [3, 1]),
        ((["crane", "dog"], 4, ["crane", "dog", "crane", "cat"]), None),
        ((["207", "003"], 1000, [], True), [207, 3]),
        (([207, 3], 1000, [], True), [207, 3]),
        (([1, 0], 2, ["cat", "dog"]), [1, 0]),
        (([[0, 1, 1], [1, 0, 0]], 3), [[0, 1, 1], [1, 0, 0]]),
        ((["cat", "dog"], 2), [0, 1]),
        ((["cat", "dog"], 1000, [], True), None),
        (([*MANY[:-1], "respelled"], 100, MANY), list(range(100))),
        ((["respelled", *MANY[:-1]], 100, MANY), None),
    ],
)
def test_each_class_finds_its_output_or_the_head_is_for_others(arguments, expected):
    assert matched(*arguments) == expected


@pytest.mark.parametrize(
    "arguments", [([0, 1], 1000, [], True), (["cat", "dog"], 5), (sorted(map(str, range(12))), 12)]
)
def test_classes_whose_outputs_cannot_be_told_are_refused(arguments):
    with pytest.raises(LayerkeepError, match="Cannot tell which of the model's"):
        matched(*arguments)


def test_a_built_in_set_is_another_task_than_a_larger_heads():
    assert matched([0, 1], 1000, standardized=torch.tensor) is None
