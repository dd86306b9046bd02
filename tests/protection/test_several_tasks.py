"""Decay and each task's own anchor, against the explicit sum of the tasks' quadratics."""

import pytest
import torch
from keeper_cases import perceptron, task
from keeper_oracles import gradients, shift_
from torch import nn

import layerkeep as lk


def assert_same_function(model, found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-9)
    torch.testing.assert_close(gradients(model, found), gradients(model, expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("importance", ["fisher", "empirical-fisher", "mas", "l2"])
@pytest.mark.parametrize("decay", [1, 0.6, 0])
def test_own_anchors_equal_one_keeper_for_each_task(importance, decay):
    model, singles = perceptron(), []
    keeper = lk.Keeper(model, importance=importance, decay=decay, anchor="each")
    for seed in range(3):
        singles.append(lk.Keeper(model, importance=importance))
        for each in (keeper, singles[-1]):
            each.consolidate(task(seed))
        shift_(model, 0.1, seed)
    expected = sum(decay**age * single.penalty() for age, single in enumerate(reversed(singles)))
    assert_same_function(model, keeper.penalty(), expected)


@pytest.mark.parametrize("importance", ["kronecker", "fisher"])
@pytest.mark.parametrize("anchor", ["last", "each"])
@pytest.mark.parametrize("decay", [1, 0.6])
def test_regression_tasks_that_share_their_axes_sum_exactly(importance, anchor, decay):
    model, tasks = nn.Linear(4, 3, bias=False).double(), []
    axes = torch.linalg.qr(torch.randn(4, 4).double())[0] if importance == "kronecker" else torch.eye(4)
    keeper = lk.Keeper(model, importance=importance, strength=2, decay=decay, anchor=anchor)
    for seed in range(3):
        inputs = (torch.rand(4, 1).double() * 3 + 0.5) * axes
        keeper.consolidate([inputs], likelihood="gaussian", exact=True)
        tasks.append((inputs, model.weight.detach().clone()))
        shift_(model, 0.3, seed)
    expected = 0
    for inputs, own in tasks:
        moved = model.weight - (own if anchor == "each" else tasks[-1][1])
        expected = decay * expected + (inputs @ moved.T).square().sum(1).mean()
    assert_same_function(model, keeper.penalty(), expected)


def test_a_layer_that_a_task_does_not_reach_keeps_its_own_anchor():
    model = nn.ModuleList([perceptron(), perceptron()])
    keeper, first = lk.Keeper(model, anchor="each", decay=0.5), lk.Keeper(model)
    for each in (keeper, first):
        each.consolidate(task(0), forward=lambda model, batch: model[0](batch[0]))
    shift_(model, 0.1)
    keeper.consolidate(task(1), forward=lambda model, batch: model[1](batch[0]))
    assert keeper.penalty() == first.penalty() > 0


def test_default_names_step_around_given_ones():
    keeper = lk.Keeper(perceptron(), importance="l2")
    for name in ("task 2", None, None):
        keeper.consolidate(name=name)
    assert keeper.tasks == ("task 2", "task 3", "task 4")
