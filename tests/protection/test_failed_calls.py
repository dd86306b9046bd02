"""Measuring has no side effects, and a call that fails changes nothing."""

import contextlib
import random

import numpy as np
import pytest
import torch
from keeper_cases import (
    OPTIMIZERS,
    assert_identical,
    both_forms,
    consolidated,
    perceptron,
    task,
    train,
    weights_of,
)
from torch import nn

import layerkeep as lk


class Restless(nn.Module):
    """Counts its calls in any mode, and does more in train() than set a flag."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.is_merged = False

    def train(self, mode=True):
        self.is_merged = not mode
        return super().train(mode)

    def forward(self, inputs):
        self.calls += 1
        return inputs


def with_one(part, value):
    data = task(1)
    data[-1][part][-1] = value
    return data


def augmented(data):
    for inputs, targets in data:
        yield inputs + random.random() + np.random.rand() + torch.rand(()), targets


def surroundings(model):
    return {
        "tensors": {name: value.tolist() for name, value in model.state_dict().items()},
        "gradients": [None if value.grad is None else value.grad.tolist() for value in model.parameters()],
        "trainable": [value.requires_grad for value in model.parameters()],
        "modes": [module.training for module in model.modules()],
        "merged": model[-1].is_merged,
        "random": (torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())),
    }


@both_forms
@pytest.mark.parametrize("fails", [False, True])
def test_modes_gradients_buffers_and_random_state_are_as_before(importance, fails):
    layers = [nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 3), nn.Dropout(), Restless()]
    model = nn.Sequential(*layers).double()
    model[4].eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    model[1].bias.requires_grad_(False)
    keeper, before = lk.Keeper(model, importance=importance, schedule=lk.Measured(1)), surroundings(model)
    with pytest.raises(lk.LayerkeepError) if fails else contextlib.nullcontext():
        keeper.consolidate(augmented(with_one(0, torch.nan if fails else 0)))
    assert surroundings(model) == before


BAD_CALLS = {
    "NaN": {"data": with_one(0, torch.nan)},
    "NaN or": {"data": [(torch.tensor([[torch.inf, 0, 0, 0, 0, 0]]).double(), torch.tensor([0]))]},
    "label 3 is out of range": {"data": with_one(1, 3)},
    "label -1 is out of range": {"data": with_one(1, -1)},
    "no samples": {"data": []},
    "needs the task's data": {"data": None},
    "nothing is scored": {"data": [(torch.ones(4, 6).double(), torch.full((4,), -100))]},
    "already consolidated": {"name": "task 1"},
    "samples must be": {"samples": 0},
    "Did you mean 'gaussian'": {"likelihood": "gausian"},
    "does not use loss=": {"loss": print},
    "no trainable parameter": {"forward": lambda model, batch: model(batch[0]).detach()},
}


@both_forms
def test_bad_consolidations_are_named_and_the_run_goes_on_as_without_them(importance):
    results = []
    for bad_calls in ({}, BAD_CALLS):
        model = perceptron(100)
        keeper, optimizer = consolidated(model, importance=importance), OPTIMIZERS["adam"](model)
        keeper.attach(optimizer)
        train(model, optimizer, task(1), 21)
        state, weights = keeper.state_dict(), weights_of(model)
        for message, arguments in bad_calls.items():
            with pytest.raises(lk.LayerkeepError, match=message):
                keeper.consolidate(**{"data": task(1), **arguments})
            assert_identical(keeper.state_dict(), state)
            assert_identical(weights_of(model), weights)
        train(model, optimizer, task(1), 10)
        results.append(weights_of(model))
    assert_identical(*results)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strength": -1}, "strength must be"),
        ({"strength": float("nan")}, "strength must be"),
        ({"budget": 0}, "budget must be"),
        ({"budget": 0.1, "strength": 1}, "not both"),
        ({"budget": 0.1, "anchor": "each"}, "anchor='each'"),
        ({"budget": 0.1, "importance": "mas"}, "needs curvature"),
        ({"decay": 1.5}, "decay must be"),
        ({"decay": 0.5, "importance": "rwalk"}, "Leave out decay"),
        ({"decay": 0.5, "importance": "l2"}, "Leave out decay"),
        ({"importance": "fischer"}, "Did you mean 'fisher'"),
        ({"schedule": "geometric"}, "schedule must be"),
        ({"schedule": {"0": -1}}, "weight of '0'"),
        ({"layers": "blocks"}, "Did you mean 'block'"),
        ({"layers": {"head": nn.Linear(1, 1)}}, "'head' is not given by names"),
        ({"batchnorm": True}, "Unknown batchnorm"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(lk.LayerkeepError, match=message):
        lk.Keeper(perceptron(), **settings)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("strength", -1, "strength must be"),
        ("budget", -1, "budget must be"),
        ("schedule", {"nowhere": 1}, "Unknown layer 'nowhere'"),
        ("schedule", lk.Geometric(1e-300), "infinite weight"),
        ("schedule", lk.Measured(1), "Measured needs"),
    ],
)
def test_a_refused_change_keeps_the_old_settings(name, value, message):
    keeper = consolidated(perceptron())
    before = keeper.state_dict()
    with pytest.raises(lk.LayerkeepError, match=message):
        setattr(keeper, name, value)
    assert_identical(keeper.state_dict(), before)
