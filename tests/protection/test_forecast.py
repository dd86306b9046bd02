import copy

import pytest
import torch
from keeper_cases import OPTIMIZERS, both_forms, consolidated, divergence, joined, perceptron, task, train
from keeper_oracles import shift_
from torch import nn

import layerkeep as lk


def after_two_tasks(**settings):
    model = perceptron()
    keeper = lk.Keeper(model, **settings)
    for seed in range(2):
        keeper.consolidate(task(seed))
        assert keeper.forecast().total == 0
        shift_(model, 0.05, seed)
    return keeper.forecast()


@both_forms
@pytest.mark.parametrize(
    "settings",
    [
        {"strength": 0},
        {"schedule": lk.Step(1, 0)},
        {"decay": 0.3},
        {"decay": 0},
        {"anchor": "each"},
        {"budget": 1},
    ],
)
def test_no_setting_changes_the_forecast(importance, settings):
    found, plain = after_two_tasks(importance=importance, **settings), after_two_tasks(importance=importance)
    assert found.layers == pytest.approx(plain.layers)
    assert found.total == pytest.approx(sum(found.layers.values()))
    assert found.total > 0


@both_forms
def test_the_drift_is_put_down_to_the_layer_that_moved(importance):
    model = perceptron()
    keeper = consolidated(model, importance=importance)
    shift_(model[2], 0.1)
    forecast = keeper.forecast()
    assert list(forecast.layers.items()) == [("0", 0), ("2", forecast.total), ("4", 0)]
    assert forecast.total > 0


@both_forms
def test_it_is_the_mean_over_the_old_tasks_in_nats_at_unit_variance(importance):
    model = nn.Linear(3, 2, bias=False).double()
    keeper = lk.Keeper(model, importance=importance)
    tasks = [torch.diag(torch.rand(3).double() + size).repeat(size, 1) for size in (1, 2)]
    for inputs in tasks:
        keeper.consolidate([inputs], likelihood="gaussian", exact=True)
    before = copy.deepcopy(model)
    shift_(model, 0.2)
    drifts = [(model(inputs) - before(inputs)).square().sum(1).mean().item() / 2 for inputs in tasks]
    assert keeper.forecast().total == pytest.approx(sum(drifts) / 2, rel=1e-4)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_it_is_within_a_factor_of_two_of_the_drift_on_held_out_data(optimizer):
    model, old = perceptron(32), task(0, 1024, 64)
    train(model, OPTIMIZERS["adam"](model), old[:8], 80)
    keeper, (held_out, _) = consolidated(model, old[:8], strength=1), joined(old[8:])
    before, stepper = model(held_out), OPTIMIZERS[optimizer](model)
    keeper.attach(stepper)
    for _ in range(3):
        train(model, stepper, task(1, 128), 8)
        drift = divergence(before, model(held_out))
        assert drift > 0.01
        assert drift / 2 < keeper.forecast().total < drift * 2


def test_it_needs_curvature_and_a_task():
    with pytest.raises(lk.LayerkeepError, match="no old task"):
        lk.Keeper(perceptron()).forecast()
    for importance in ("si", "mas", "rwalk", "l2"):
        with pytest.raises(lk.LayerkeepError, match="needs curvature"):
            lk.Keeper(perceptron(), importance=importance).forecast()
