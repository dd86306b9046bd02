"""The model changes under the Keeper: adapters are merged or reset, and weights are replaced."""

import copy

import pytest
import torch
from keeper_cases import OPTIMIZERS, assert_identical, consolidated, perceptron, task, train, weights_of
from keeper_oracles import shift_
from tiny_language_models import adam, with_lora
from torch import nn
from torch.nn.utils import parametrizations, prune

import layerkeep as lk

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")


class OwnAdapter(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer.requires_grad_(False)
        self.down = nn.Parameter(torch.randn(2, layer.in_features).double() / 3)
        self.up = nn.Parameter(torch.randn(layer.out_features, 2).double() / 3)

    def forward(self, inputs):
        return self.layer(inputs) + inputs @ self.down.T @ self.up.T

    def merge_and_reset(self):
        self.layer.weight.data += self.up.data @ self.down.data
        self.up.data.zero_()


def with_own_adapter():
    model = perceptron()
    model[2] = OwnAdapter(model[2])
    return model


def with_peft_adapter(model=None, **options):
    return with_lora(model or perceptron(), target_modules=["0", "2"], **options)


@pytest.mark.parametrize("importance", ["kronecker", "fisher", "l2"])
@pytest.mark.parametrize("is_reloaded", [False, True])
def test_an_own_adapter_that_was_merged_is_never_applied_twice(importance, is_reloaded):
    model = with_own_adapter()
    keeper = consolidated(model, importance=importance)
    model[2].merge_and_reset()
    if is_reloaded:
        state, keeper = keeper.state_dict(), lk.Keeper(model)
        keeper.load_state_dict(state)
    optimizer = adam(model)
    with pytest.raises(lk.LayerkeepError, match=r"'2\.layer\.weight'.*'2\.up'.*merged"):
        keeper.penalty()
    with pytest.warns(lk.LayerkeepWarning, match="merged"):
        handle = keeper.attach(optimizer)
    with handle, pytest.raises(lk.LayerkeepError, match="twice"):
        train(model, optimizer, task(1), 1)
    keeper.consolidate(task(0), likelihood="categorical", name="again")
    assert keeper.penalty() == 0


@pytest.mark.parametrize("settings", [{"importance": "mas"}, {"importance": "l2"}, {"anchor": "each"}])
@pytest.mark.parametrize("rank", [2, 3])
def test_a_replaced_lora_adapter_is_refused_where_its_factors_have_terms(settings, rank):
    model = with_peft_adapter(init_lora_weights=False)
    keeper = lk.Keeper(model, **settings)
    keeper.consolidate(None if settings.get("importance") == "l2" else task(0))
    with_peft_adapter(model.merge_and_unload(), r=rank)
    with pytest.raises(lk.LayerkeepError, match="merged and replaced"):
        keeper.penalty()


def test_a_merge_in_the_middle_of_training_is_noticed_within_a_few_steps():
    model = with_own_adapter()
    optimizer = adam(model)
    with consolidated(model, importance="fisher").attach(optimizer):
        train(model, optimizer, task(1), 5)
        model[2].merge_and_reset()
        with pytest.raises((lk.LayerkeepError, lk.LayerkeepWarning), match="merged"):
            train(model, optimizer, task(1), 2)


def test_lora_that_is_merged_and_reset_in_place_goes_on_counting():
    model = with_peft_adapter()
    keeper, optimizer = consolidated(model), adam(model)
    with keeper.attach(optimizer):
        train(model, optimizer, task(1), 10)
        expected = keeper.forecast().total
        for layer in model.base_model.model[:3:2]:
            layer.base_layer.weight.data += layer.get_delta_weight("default")
            layer.reset_lora_parameters("default", True)
        optimizer.param_groups[0]["lr"] = 1e-12
        train(model, optimizer, task(1), 1)
    assert keeper.forecast().total == pytest.approx(expected, rel=1e-4)


def test_other_frozen_weights_are_named_by_the_forecast():
    model = with_own_adapter()
    keeper = consolidated(model)
    nn.init.normal_(model[2].layer.bias)
    with pytest.raises(lk.LayerkeepError, match=r"'2\.layer\.bias': frozen, and changed"):
        keeper.forecast()
    assert not keeper.can_forecast


@pytest.mark.parametrize(
    "reset", [lambda head: head.reset_parameters(), lambda head: head.weight.data.zero_()]
)
def test_a_head_that_was_reset_is_named_at_attach(reset):
    model = perceptron(100)
    keeper = consolidated(model, importance="fisher")
    reset(model[4])
    with pytest.warns(lk.LayerkeepWarning, match=r"'4\.weight': reset"):
        keeper.attach(adam(model)).remove()


@pytest.mark.parametrize(
    "change", [parametrizations.spectral_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)]
)
def test_a_weight_that_is_computed_since_is_named(change):
    model = perceptron()
    keeper = consolidated(model)
    change(model[2])
    with pytest.warns(lk.LayerkeepWarning, match=r"'2\.weight': pruned or reparametrised"):
        keeper.attach(adam(model)).remove()
    consolidated(model).attach(adam(model)).remove()


def test_a_weight_norm_that_is_added_since_is_refused():
    model = perceptron()
    keeper = consolidated(model)
    parametrizations.weight_norm(model[2])
    with pytest.raises(lk.LayerkeepError, match="weight_norm, consolidate with a new Keeper"):
        keeper.attach(adam(model))


class WithTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = with_own_adapter()
        self.teacher = copy.deepcopy(self.student[4]).requires_grad_(False)

    def forward(self, inputs):
        return self.student(inputs)


@pytest.mark.parametrize("data", [task(0), None])
def test_a_moving_average_inside_the_model_and_a_cast_raise_no_alarm(data):
    model = WithTeacher()
    keeper = lk.Keeper(model, importance="l2")
    keeper.consolidate(data)
    model.teacher.weight.data += 1
    model.bfloat16().double()
    optimizer = adam(model)
    for _ in range(2):
        with keeper.attach(optimizer):
            train(model, optimizer, task(1), 6)
    assert keeper.penalty() > 0


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("through", ["copy_", "assignment"])
def test_an_average_written_through_data_is_left_as_it_is(adapted, through):
    model = perceptron(100)
    model = with_lora(model, target_modules=["0"], modules_to_save=["2"]) if adapted else model
    keeper, optimizer = consolidated(model), OPTIMIZERS["adam"](model)
    average = copy.deepcopy(model)
    shift_(average, 0.01)
    with keeper.attach(optimizer):
        train(model, optimizer, task(1), 19)
        assert keeper._protector.training.pulls.rates, "no update is due"
        for value, mean in zip(model.parameters(), average.parameters(), strict=True):
            value.data = value.data.copy_(mean.data) if through == "copy_" else mean.data.clone()
    assert_identical(weights_of(model), weights_of(average))
