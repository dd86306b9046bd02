import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from tiny_recipes import class_recipe, tiny_recipe

from layerkeep.apps.research.methods.baselines import refill
from layerkeep.apps.research.runs.experiment import Experiment
from layerkeep.apps.research.runs.runner import run_recipe

REPLAY = {"method": {"name": "replay", "memory": 60}}


def test_every_sample_of_every_task_is_equally_likely_to_be_kept():
    counts = np.zeros(20)
    for trial in range(4000):
        kept = []
        for task, arriving in enumerate((range(3), range(3, 15), range(15, 20))):
            kept = refill(kept, 5, arriving, seed=3 * trial + task)
        assert len(set(kept)) == 5
        counts[kept] += 1
    assert chisquare(counts).pvalue > 0.01


def test_a_batch_is_new_samples_joined_by_some_from_the_memory():
    experiment = Experiment(class_recipe(REPLAY | {"method.replayed": 10}), device="cpu")
    method = experiment.method
    assert len(next(method.batch_indices(0, seed=0))) == 32
    experiment.advance()
    experiment.advance()
    indices = next(method.batch_indices(2, seed=0))
    _, labels = method.samples(2).batch(indices, experiment.device)
    assert len(method.kept) == 60 and len(indices) == 42
    assert labels[:32].min() >= 6 and labels[32:].max() < 6
    assert set(indices[32:].tolist()) <= set(method.kept)


def test_a_remembered_sample_is_augmented_anew_when_drawn():
    experiment = Experiment(class_recipe(REPLAY | {"data.augment": ["crop"]}), device="cpu")
    inputs, _ = experiment.method.samples(1).batch(torch.tensor([0, 0, 0]), "cpu", torch.tensor([1, 2, 1]))
    assert torch.equal(inputs[0], inputs[2]) and not torch.equal(inputs[0], inputs[1])


@pytest.mark.parametrize("protection", [None, {"samples": 60}, {"importance": "si"}], ids=str)
def test_replay_keeps_old_classes_alone_and_with_a_keeper(protection):
    plain, replayed = (
        run_recipe(class_recipe(changes), device="cpu").test.last_accuracy
        for changes in ({}, REPLAY | {"protection": protection})
    )
    assert replayed > max(0.75, plain + 0.2)


@pytest.mark.parametrize("scenario", ["task", "domain"])
def test_replay_lessens_forgetting_in_the_other_scenarios(scenario):
    shared = {"data.scenario": scenario, "training.steps": 60, "training.lr": 0.2}
    plain, replayed = (
        run_recipe(tiny_recipe(shared | changes), device="cpu").test.forgetting
        for changes in ({}, {"method": {"name": "replay", "memory": 500}})
    )
    assert replayed < plain / 2
