import copy
import pickle

import pytest
import torch
from keeper_cases import OPTIMIZERS, both_forms, consolidated, joined, task, train
from tiny_language_models import with_lora
from torch import nn

import layerkeep as lk


def network():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3)).double()


def has_moving_statistics(model, layer):
    before = layer.running_mean.clone()
    model.train()(torch.randn(8, 6).double())
    return not torch.equal(layer.running_mean, before)


@both_forms
def test_the_default_keeps_the_old_accuracy_where_moving_statistics_lose_it(importance):
    trained, data = network(), task(0, 128, 64)
    train(trained, OPTIMIZERS["sgd"](trained), data, 60)
    inputs, targets = joined(data)

    def accuracy(model):
        return (model.eval()(inputs).argmax(1) == targets).double().mean().item()

    found = {}
    for name, settings in (("default", {}), ("update", {"batchnorm": "update"})):
        model = copy.deepcopy(trained)
        keeper = consolidated(model, data, importance=importance, **settings)
        for _ in range(30):
            model.train()(inputs * 2 + 4)
        assert model[1].training
        assert keeper.penalty() == 0
        found[name] = accuracy(model)
    assert found["default"] == accuracy(trained) > found["update"] + 0.1


def test_statistics_are_held_from_consolidation_or_loading_until_close():
    model, other = network(), network()
    keeper, attributes = lk.Keeper(model), set(vars(model[1]))
    assert has_moving_statistics(model, model[1])
    keeper.consolidate(task(0))
    lk.Keeper(other).load_state_dict(keeper.state_dict())
    assert not has_moving_statistics(model, model[1])
    assert not has_moving_statistics(other, other[1])
    keeper.close()
    assert has_moving_statistics(model, model[1])
    assert set(vars(model[1])) == attributes
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_layer_added_later_learns_its_statistics():
    model = network()
    consolidated(model)
    model.append(nn.BatchNorm1d(3).double())
    assert has_moving_statistics(model, model[4])


def test_an_error_inside_the_layer_leaves_its_mode():
    model = network()
    consolidated(model)
    with pytest.raises(RuntimeError):
        model[1](torch.zeros(2, 5).double())
    assert model[1].training


def test_the_forecast_and_a_budget_warn_of_moving_statistics():
    model = network()
    with pytest.warns(lk.LayerkeepWarning, match="batchnorm='update'"):
        consolidated(model, batchnorm="update").forecast()
    optimizer = OPTIMIZERS["sgd"](model)
    consolidated(model, batchnorm="update", budget=0.1).attach(optimizer)
    with pytest.warns(lk.LayerkeepWarning, match="batchnorm='update'"):
        train(model, optimizer, task(1), 1)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_free_unless_the_keeper_is_copied_with_it(duplicate):
    model = network()
    keeper = consolidated(model)
    alone, (held, its_keeper) = duplicate(model), duplicate((model, keeper))
    assert has_moving_statistics(alone, alone[1])
    assert not has_moving_statistics(held, held[1])
    its_keeper.close()
    assert has_moving_statistics(held, held[1])
    assert not has_moving_statistics(model, model[1])


def test_update_bn_leaves_the_protected_model_its_statistics():
    model = network()
    assert has_moving_statistics(model, model[1])
    consolidated(model)
    before = model.eval()(task(0)[0][0])
    with pytest.warns(lk.LayerkeepWarning, match="update_bn"):
        torch.optim.swa_utils.update_bn(task(1), model)
    assert torch.equal(model(task(0)[0][0]), before)


def test_a_state_locks_the_statistics_inside_a_peft_model():
    model = with_lora(network(), target_modules=["0"])
    lk.Keeper(model).load_state_dict(consolidated(network()).state_dict())
    assert not has_moving_statistics(model, model.base_model.model[1])
