"""A model is protected once, or the run is stopped."""

import copy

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
from keeper_oracles import shift_
from torch import nn

import layerkeep as lk

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")

WRAPPERS = {"compile": lambda model: torch.compile(model, backend="eager"), "parallel": nn.DataParallel}


@both_forms
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapping_keeps_the_penalty(importance, wrapper):
    model = perceptron()
    keeper = consolidated(model, importance=importance)
    wrapped = WRAPPERS[wrapper](model)
    measured, loaded = consolidated(wrapped, importance=importance), lk.Keeper(wrapped)
    loaded.load_state_dict(keeper.state_dict())
    shift_(wrapped, 0.1)
    expected = keeper.penalty()
    model[2] = WRAPPERS[wrapper](model[2])
    assert keeper.penalty() == measured.penalty() == loaded.penalty() == expected > 0


def test_a_model_compiled_in_place_is_measured_eagerly():
    model, graphs = perceptron(), []
    expected = consolidated(model).state_dict()
    model.compile(backend=lambda graph, _inputs: graphs.append(graph) or graph)
    assert_identical(consolidated(model).state_dict(), expected)
    assert not graphs


@both_forms
def test_the_penalty_follows_new_parameter_objects_and_another_precision(importance):
    model = perceptron()
    keeper = consolidated(model, importance=importance)
    shift_(model, 0.1)
    expected = keeper.penalty().item()
    model.load_state_dict(weights_of(model), assign=True)
    penalty = keeper.penalty()
    penalty.backward()
    assert penalty.item() == expected
    assert all(parameter.grad.any() for parameter in model.parameters())
    model.float()
    assert keeper.penalty().item() == pytest.approx(expected, rel=1e-4)


def use(keeper, model, way):
    if way == "attach":
        optimizer = OPTIMIZERS["sgd"](model)
        with keeper.attach(optimizer):
            train(model, optimizer, task(1), 2)
    else:
        keeper.penalty().backward()


@both_forms
@pytest.mark.parametrize("way", ["attach", "penalty"])
def test_training_with_nothing_consolidated_is_refused(importance, way):
    model = perceptron()
    with pytest.raises(lk.LayerkeepError, match="Nothing is consolidated"):
        use(lk.Keeper(model, importance=importance), model, way)
    assert_identical(weights_of(model), weights_of(perceptron()))


@both_forms
def test_a_second_optimizer_is_noticed_and_a_layer_left_alone_is_not(importance):
    model = perceptron()
    head, rest = OPTIMIZERS["sgd"](model[4]), OPTIMIZERS["sgd"](model[:4])
    consolidated(model, importance=importance).attach(head)
    train(model, head, task(1), 5)
    model.load_state_dict(weights_of(model))
    train(model, head, task(1), 5)
    with pytest.raises(lk.LayerkeepError, match=r"'0\.weight'.*outside the attached optimizer"):
        for _ in range(4):
            train(model, head, task(1), 1)
            rest.step()


def test_an_optimizer_of_a_copy_is_refused():
    model = perceptron()
    with pytest.raises(lk.LayerkeepError, match="none of this model's parameters"):
        consolidated(model).attach(OPTIMIZERS["sgd"](copy.deepcopy(model)))


@both_forms
def test_protection_cannot_be_applied_twice(importance):
    model = perceptron()
    keeper, optimizer = consolidated(model, importance=importance), OPTIMIZERS["sgd"](model)
    with keeper.attach(optimizer):
        train(model, optimizer, task(1), 2)
        other = consolidated(model)
        for second in (keeper.penalty, lambda: keeper.attach(optimizer), lambda: other.attach(optimizer)):
            with pytest.raises(lk.LayerkeepError, match="twice"):
                second()
        with torch.no_grad():
            logged = keeper.penalty()
    assert keeper.penalty() == logged > 0
    keeper.attach(optimizer).remove()


def trained_at_a_great_strength(importance):
    """Also returns the largest change in an old prediction."""
    model = perceptron(100).float()
    old, new = ([(inputs.float(), targets) for inputs, targets in task(seed)] for seed in (0, 1))
    keeper, before = consolidated(model, old, importance=importance, strength=1e4), model(old[0][0])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with keeper.attach(optimizer):
        train(model, optimizer, new, 60)
    return model, keeper, optimizer, (model(old[0][0]).softmax(1) - before.softmax(1)).abs().max()


@both_forms
def test_a_great_strength_keeps_the_old_predictions(importance):
    *_, change = trained_at_a_great_strength(importance)
    assert change < 0.1


@both_forms
def test_sgd_stays_finite_where_the_penalty_diverges(importance):
    _, keeper, optimizer, _ = trained_at_a_great_strength(importance)
    assert keeper.forecast().total < 1e-3
    for _ in range(40):
        optimizer.zero_grad()
        keeper.penalty().backward()
        optimizer.step()
    assert not keeper.penalty().isfinite()


@both_forms
def test_three_groups_and_a_scheduler_keep_their_rates(importance):
    model = perceptron()
    keeper, before = consolidated(model, importance=importance), weights_of(model)
    groups = [{"params": model[at].parameters(), "lr": rate} for at, rate in ((0, 0), (2, 0.01), (4, 0.1))]
    optimizer = torch.optim.SGD(groups)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model[0].bias.data += 1
    with keeper.attach(optimizer):
        for _ in range(3):
            train(model, optimizer, task(1), 1)
            scheduler.step()
    assert [group["lr"] for group in optimizer.param_groups] == [0, 0.00125, 0.0125]
    assert_identical(model[0].bias, before["0.bias"] + 1)


def test_a_closed_keeper_leaves_plain_training_and_can_still_be_read():
    model, plain = perceptron(), perceptron()
    keeper, optimizer = consolidated(model), OPTIMIZERS["sgd"](model)
    keeper.attach(optimizer)
    keeper.close()
    train(model, optimizer, task(1), 3)
    train(plain, OPTIMIZERS["sgd"](plain), task(1), 3)
    assert_identical(weights_of(model), weights_of(plain))
    assert keeper.forecast().total > 0
    with pytest.raises(lk.LayerkeepError, match="closed"):
        keeper.penalty()
