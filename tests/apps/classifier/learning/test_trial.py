"""The default trains the backbone only where that wins."""

import copy

import pytest
import torch
from torch import nn

from layerkeep.apps.classifier.learning import fine_tuning
from layerkeep.apps.classifier.learning.learner import Learner
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.data.examples import Examples


class Points:
    """An encoder of texts that spell a point."""

    def __call__(self, values, seeds=None):
        return torch.tensor([list(map(float, value.split())) for value in values])


@pytest.fixture
def half_blind(monkeypatch):
    """Its backbone mostly sees the first of four coordinates."""
    monkeypatch.setattr("layerkeep.models.classifier.probe_values", lambda _: ["0 0 0 0"])
    monkeypatch.setattr(NamedClassifier, "require_kind", lambda *_: None)
    monkeypatch.setattr(fine_tuning, "_RATE", 0.2)
    backbone = nn.Linear(4, 1, bias=False)
    backbone.weight.data = torch.tensor([[1, 0.2, 0, 0]])
    return Learner(NamedClassifier(backbone, Points()))


def points(count, gap, names="ab"):
    labels = torch.arange(count) % 2
    rows = torch.randn(count, 4) + labels[:, None] * torch.tensor(gap)
    texts = [" ".join(map(str, row)) for row in rows.tolist()]
    return Examples("text", texts, labels, list(names))


@pytest.mark.parametrize(
    ("count", "gap", "outcome"),
    [
        (600, [0, 5, 0, 0], "trained"),
        (600, [1, 0.2, 0, 0], "tried"),
        (600, [6, 0, 0, 0], "frozen"),
        (200, [0, 5, 0, 0], "frozen"),
    ],
)
def test_training_stays_only_where_it_wins(half_blind, teach, count, gap, outcome):
    frozen, data = copy.deepcopy(half_blind), points(count, gap)
    summary, plain = teach(half_blind, data), teach(frozen, data, epochs=0)
    assert (summary.backbone, plain.backbone) == (outcome, "frozen")
    if outcome == "trained":
        assert summary.validation_accuracy > plain.validation_accuracy + 0.15
    else:
        torch.testing.assert_close(half_blind.model.state_dict(), frozen.model.state_dict(), rtol=0, atol=0)
    assert teach(half_blind, points(600, [0, 0, 5, 0], "cd")).backbone == "frozen"


def test_each_input_is_read_once_even_in_a_trial(half_blind, teach, monkeypatch):
    rows, read = [], Examples.read
    monkeypatch.setattr(Examples, "read", lambda self, row: rows.append(row) or read(self, row))
    assert teach(half_blind, points(600, [1, 0.2, 0, 0])).backbone == "tried"
    assert rows == list(range(600))
