import copy

import pytest
import torch
import torch.nn.functional as F
from keeper_cases import (
    OPTIMIZERS,
    assert_identical,
    both_forms,
    consolidated,
    divergence,
    joined,
    perceptron,
    task,
    train,
    weights_of,
)

import layerkeep as lk

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")

OLD, NEW = task(0, 512, 64), task(1, 128)


@pytest.fixture(scope="module")
def trained():
    model = perceptron(100)
    train(model, OPTIMIZERS["sgd"](model), OLD[:4], 40)
    return model


@both_forms
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_budget_is_used_and_kept(trained, importance, optimizer):
    model, (inputs, targets) = copy.deepcopy(trained), joined(NEW)
    keeper, stepper = (
        consolidated(model, OLD[:4], importance=importance, budget=0.05),
        OPTIMIZERS[optimizer](model),
    )
    with keeper.attach(stepper):
        train(model, stepper, NEW, 61)
    # The limit is 70% of the budget, and the strength wavers below it.
    assert 0.5 < keeper.forecast().total / (0.7 * 0.05) <= 1 + 1e-9
    assert keeper.strength > 0
    assert F.cross_entropy(model(inputs), targets) < 0.9 * F.cross_entropy(trained(inputs), targets)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    "is_linearised",
    [
        True,
        pytest.param(
            False,
            marks=pytest.mark.xfail(
                raises=AssertionError,
                strict=True,
                reason="most of this drift is not linear in the weights, so the forecast misses it",
            ),
        ),
    ],
)
def test_the_drift_on_held_out_data_is_near_the_budget(trained, optimizer, is_linearised):
    model, (held_out, _) = copy.deepcopy(trained), joined(OLD[4:])
    keeper, stepper = consolidated(model, OLD[:4], budget=0.05), OPTIMIZERS[optimizer](model)
    with keeper.attach(stepper):
        train(model, stepper, NEW, 61)
    before, after = trained(held_out), model(held_out)
    if is_linearised:
        start, end = weights_of(trained), weights_of(model)
        nudged = {name: start[name].lerp(end[name], 1e-6) for name in start}
        after = before.lerp(torch.func.functional_call(trained, nudged, held_out), 1e6)
    assert divergence(before, after) < 2 * 0.05


@both_forms
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_loose_budget_is_plain_training(importance, optimizer):
    model, plain = perceptron(100), perceptron(100)
    keeper, stepper = consolidated(model, importance=importance, budget=1e4), OPTIMIZERS[optimizer](model)
    with keeper.attach(stepper):
        train(model, stepper, NEW, 21)
    train(plain, OPTIMIZERS[optimizer](plain), NEW, 21)
    assert_identical(weights_of(model), weights_of(plain))


@both_forms
def test_each_task_has_a_budget_of_its_own_and_a_strength_ends_it(importance):
    model = perceptron()
    keeper, stepper = lk.Keeper(model, importance=importance, budget=0.001), OPTIMIZERS["sgd"](model)
    keeper.attach(stepper)
    for seed in range(2):
        keeper.consolidate(task(seed))
        train(model, stepper, task(seed + 1), 15)
        assert 0.0005 < keeper.forecast().total <= 0.001 * (1 + 1e-9)
    keeper.strength = 0
    train(model, stepper, task(2), 15)
    assert keeper.budget is None
    assert keeper.forecast().total > 0.005


def test_a_budget_that_the_schedule_defeats_is_refused():
    model = perceptron()
    stepper = OPTIMIZERS["sgd"](model)
    consolidated(model, budget=1e-5, schedule=lk.Step(1, 0)).attach(stepper)
    with pytest.raises(lk.LayerkeepError, match="cannot be met"):
        train(model, stepper, NEW, 5)


def test_a_budget_needs_attach_and_an_optimizer_with_a_known_step():
    model = perceptron()
    keeper, stepper = consolidated(model, budget=0.1), torch.optim.RMSprop(model.parameters())
    with pytest.raises(lk.LayerkeepError, match="needs attach"):
        keeper.penalty()
    with pytest.raises(lk.LayerkeepError, match="not RMSprop"):
        keeper.attach(stepper)
    keeper.strength = 1
    keeper.attach(stepper)
    with pytest.raises(lk.LayerkeepError, match="not RMSprop"):
        keeper.budget = 0.1
    assert (keeper.strength, keeper.budget) == (1, None)
