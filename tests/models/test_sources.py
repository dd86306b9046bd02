"""Which head a checkpoint is profiled under."""

import pytest
import torch
import transformers
from tiny_backbones import save_bert

from layerkeep import LayerkeepWarning
from layerkeep.data.examples import Examples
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
