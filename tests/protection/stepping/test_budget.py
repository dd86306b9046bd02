import copy
import re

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
from torch import nn
from torch.nn.utils import prune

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


def of_another_shape(activation, width, seed):
    torch.manual_seed(1)
    layers = [nn.Linear(6, width), activation(), nn.Linear(width, width), activation(), nn.Linear(width, 3)]
    model, old = nn.Sequential(*layers).double(), task(seed, 512, 64)
    train(model, OPTIMIZERS["sgd"](model), old[:4], 40)
    return model, old, task(seed + 1, 128)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("shape", [(nn.Tanh, 100, 0), (nn.ReLU, 100, 4), (nn.Tanh, 30, 4)], ids=str)
def test_the_budget_holds_on_unseen_data_where_most_drift_is_not_linear_in_the_weights(shape, optimizer):
    model, old, new = of_another_shape(*shape)
    held_out, (inputs, targets) = joined(old[4:])[0], joined(new)
    before, loss = model(held_out), F.cross_entropy(model(inputs), targets)
    with consolidated(model, old[:4], budget=0.05).attach(stepper := OPTIMIZERS[optimizer](model)):
        train(model, stepper, new, 61)
    assert divergence(before, model(held_out)) < 1.2 * 0.05
    assert F.cross_entropy(model(inputs), targets) < 0.8 * loss


def test_with_probes_no_more_than_the_budget_is_measured_at_the_end(trained):
    keeper = lk.Keeper(model := copy.deepcopy(trained), budget=0.05)
    keeper.consolidate(OLD[:4], probes=OLD[4:])
    with keeper.attach(stepper := OPTIMIZERS["adam"](model)):
        train(model, stepper, NEW, 29)
    assert 0.025 < keeper.forecast().total <= 0.05


def stand_ins(keeper):
    return [each for name, each in keeper.state_dict().items() if re.fullmatch(r"stand_ins/.*batch\.0", name)]


def test_a_stand_in_is_no_sample_and_can_be_refused(trained):
    (made_up,) = stand_ins(consolidated(trained, OLD[:4], budget=0.05))
    inputs = joined(OLD[:4])[0]
    assert torch.cdist(made_up, inputs).min() > 0.1
    torch.testing.assert_close(made_up.mean(0), inputs.mean(0), atol=0.3, rtol=0)
    (keeper := lk.Keeper(trained, budget=0.05)).consolidate(OLD[:4], probes=0)
    assert not stand_ins(keeper) and not stand_ins(consolidated(trained))


def test_stand_ins_need_their_forward_again_after_loading(tmp_path):
    def forward(model, batch):
        return model(batch[0])

    (keeper := lk.Keeper(model := perceptron(), budget=0.05)).consolidate(task(0), forward=forward)
    keeper.save(tmp_path / "state")
    train(model, OPTIMIZERS["adam"](model), NEW, 20)
    assert lk.Keeper.load(tmp_path / "state", model, forward=forward).forecast() == keeper.forecast()
    with pytest.warns(lk.LayerkeepWarning, match="forward="):
        (loaded := lk.Keeper.load(tmp_path / "state", model)).forecast()
    with pytest.raises(lk.LayerkeepError, match="forward="), loaded.attach(sgd := OPTIMIZERS["sgd"](model)):
        train(model, sgd, NEW, 1)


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


@pytest.mark.parametrize("change", ["frozen", "pruned"])
def test_a_budget_refuses_drift_that_it_cannot_see(change):
    model = nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.Tanh(), nn.Linear(8, 3))
    inputs, labels = torch.randn(32, 4), torch.randint(3, (32,))
    keeper = lk.Keeper(model, budget=0.05)
    keeper.consolidate([(inputs, labels)])
    if change == "frozen":
        model[0].weight.mul_(3)
    else:
        prune.l1_unstructured(model[2], "weight", 0.9)
    optimizer = torch.optim.SGD(model[2].parameters(), lr=0.01)
    with pytest.warns(lk.LayerkeepWarning, match=change):
        handle = keeper.attach(optimizer)
    with pytest.raises(lk.LayerkeepError, match="budget cannot be kept"), handle:
        train(model, optimizer, [(inputs, labels)], 1)
