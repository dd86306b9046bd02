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
from keeper_oracles import gradients, shift_, stored
from torch import nn

import layerkeep as lk

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")


def grown(layer, inputs, outputs):
    larger = nn.Linear(inputs, outputs).double()
    larger.weight.data[: layer.out_features, : layer.in_features] = layer.weight
    larger.bias.data[: layer.out_features] = layer.bias
    return larger


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.heads = perceptron()[:4], nn.ModuleList([nn.Linear(8, 3).double()])

    def forward(self, inputs):
        return self.heads[-1](self.trunk(inputs))


@both_forms
@pytest.mark.parametrize("anchor", ["last", "each"])
def test_new_rows_of_a_head_are_free_until_consolidated(importance, anchor):
    model = perceptron(classes=4)
    keeper = consolidated(model, importance=importance, anchor=anchor)
    shift_(model, 0.1)
    before = keeper.penalty()
    model[4] = grown(model[4], 8, 6)
    assert keeper.penalty() == before
    assert gradients(model, keeper.penalty())["4.weight"].any(1).tolist() == [True] * 4 + [False] * 2
    keeper.consolidate([(inputs, targets + 3) for inputs, targets in task(1)])
    shift_(model, 0.1)
    assert gradients(model, keeper.penalty())["4.weight"].any(1).all()


@both_forms
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_attach_holds_the_old_rows_and_trains_the_new(importance, optimizer):
    model = perceptron(classes=4)
    keeper = consolidated(model, importance=importance, strength=1e9)
    model[4] = grown(model[4], 8, 6)
    before, stepper = weights_of(model), OPTIMIZERS[optimizer](model)
    with keeper.attach(stepper):
        train(model, stepper, [(inputs, targets + 3) for inputs, targets in task(1)], 10)
    # A shift common to all the old rows changes none of their predictions, so it is free.
    moves = (model[4].weight - before["4.weight"]).detach()
    assert (moves[:4] - moves[:4].mean(0)).abs().max() < 0.02 * moves[4:].abs().amax(1).min()


@both_forms
def test_a_widened_layer_keeps_the_old_curvature(importance):
    model, inputs = nn.Sequential(nn.Linear(2, 3)).double(), torch.randn(20, 2).double()
    keeper = lk.Keeper(model, importance=importance)
    keeper.consolidate([inputs], likelihood="gaussian", exact=True)
    trace = sum(values.sum() for values in stored(keeper).values())
    model[0] = grown(model[0], 4, 5)
    keeper.consolidate([torch.zeros(3, 4).double()], likelihood="gaussian", exact=True)
    # The second task curves the five biases alone, each by 1.
    torch.testing.assert_close(sum(values.sum() for values in stored(keeper).values()), trace + 5)


@both_forms
@pytest.mark.parametrize("layers", ["block", {"body": "trunk", "first head": "heads.0"}])
def test_a_new_head_is_free_and_the_old_one_keeps_its_importance(importance, layers):
    model = Heads()
    keeper = consolidated(model, importance=importance, layers=layers, schedule=lk.Geometric(2), decay=0.5)
    old_head, old_weights = stored(keeper)["heads.0.weight"], keeper.layer_weights
    model.heads.append(nn.Linear(8, 3).double())
    shift_(model.heads[1], 1)
    assert keeper.penalty() == 0
    keeper.consolidate(task(1))
    assert_identical(stored(keeper)["heads.0.weight"], old_head)
    assert keeper.layer_weights == old_weights | {"heads.1": min(old_weights.values())}
    shift_(model.heads[1], 1)
    assert keeper.penalty() > 0


@pytest.mark.parametrize("importance", ["si", "rwalk"])
def test_a_head_may_be_frozen_between_its_training_and_consolidation(importance):
    model = Heads()
    keeper, optimizer = lk.Keeper(model, importance=importance), OPTIMIZERS["sgd"](model)
    with keeper.attach(optimizer):
        train(model, optimizer, task(0), 3)
    model.heads.requires_grad_(False)
    keeper.consolidate()
    assert "heads.0.weight" in keeper.structure
    assert not model.heads[0].weight.requires_grad


@both_forms
def test_a_state_loads_into_a_grown_head_and_into_the_widened_model_it_was_saved_from(importance, tmp_path):
    model, path = perceptron(), tmp_path / "state"
    keeper = consolidated(model, importance=importance)
    keeper.save(path)
    shift_(model, 0.1)
    model[4] = grown(model[4], 8, 5)
    assert lk.Keeper.load(path, model).penalty() == keeper.penalty()
    model[2], model[4] = grown(model[2], 8, 10), grown(model[4], 10, 5)
    keeper.save(path)
    assert lk.Keeper.load(path, model).penalty().item() == pytest.approx(keeper.penalty().item())


@both_forms
def test_a_shrunken_layer_is_named_and_the_state_can_still_be_saved(importance):
    model = perceptron()
    keeper = consolidated(model, importance=importance)
    before, model[4] = keeper.state_dict(), nn.Linear(8, 2)
    with pytest.raises(lk.LayerkeepError, match=r"'4\.(weight|bias)' has shape \(2,"):
        keeper.penalty()
    assert_identical(stored(keeper), {name: before[f"values/{name}"] for name in stored(keeper)})
