import copy

import pytest
import torch
from tiny_recipes import class_recipe

import layerkeep as lk
from layerkeep.apps.research.runs.experiment import Experiment
from layerkeep.apps.research.runs.runner import run_recipe

SLCA = {"method": {"name": "slca"}, "model.hidden": [64, 64]}


def rates(experiment, task=0):
    groups = experiment.method.prepare(task, experiment.recipe.backbone_lr)
    return [group.get("lr") for group in groups]


def test_the_backbone_learns_a_hundred_times_slower_and_faster_with_depth():
    experiment = Experiment(class_recipe(SLCA | {"method.schedule": {"name": "geometric", "alpha": 3}}))
    assert rates(experiment) == [pytest.approx(5e-4), pytest.approx(15e-4), None]


@pytest.mark.parametrize("remeasure", [True, False])
def test_measured_rates_follow_the_profile_at_each_boundary(remeasure):
    schedule = {"name": "measured", "beta": 1, "remeasure": remeasure}
    experiment = Experiment(class_recipe(SLCA | {"method.schedule": schedule}), device="cpu")
    at_first = rates(experiment)
    experiment.advance()
    if remeasure:
        found = lk.profile(
            experiment.model,
            experiment.batches(experiment.stream.tasks[0].train),
            samples=64,
            batches=3,
            forward=lambda model, batch: model(batch[0], [0]),
        ).eigenvalues
        first, second, _ = rates(experiment, 1)
        assert first / second == pytest.approx(found["backbone.fc2"] / found["backbone.fc1"], rel=0.02)
    assert (rates(experiment, 1) != at_first) == remeasure


def test_old_heads_stay_as_they_were_trained_and_only_their_copies_are_aligned():
    experiment = Experiment(class_recipe(SLCA | {"training.weight_decay": 0.01}), device="cpu")
    experiment.advance()
    trained = copy.deepcopy(experiment.model.heads[0])
    experiment.advance()
    assert torch.equal(experiment.model.heads[0].weight, trained.weight)
    assert not torch.equal(experiment.method.aligned[0].weight, trained.weight)


def test_alignment_adds_accuracy_and_fine_tuning_is_far_behind():
    aligned, unaligned, plain = (
        run_recipe(class_recipe(SLCA | changes), device="cpu").test.last_accuracy
        for changes in ({}, {"method.alignment_epochs": 0}, {"method": None})
    )
    assert aligned > unaligned + 0.05 and aligned > plain + 0.2


def test_a_keeper_holds_the_backbone_closer():
    def drift(protection):
        recipe = class_recipe(SLCA | {"training.backbone_factor": 1, "protection": protection})
        experiment = Experiment(recipe, device="cpu")
        experiment.advance()
        experiment.train(1)
        return experiment.keeper.forecast().total

    assert drift({}) < drift({"strength": 0}) / 2
