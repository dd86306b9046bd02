"""Curvature on the merged update of LoRA adapters."""

import copy

import pytest
import torch
import torch.nn.functional as F
from keeper_cases import joined, perceptron, task, train
from keeper_oracles import shift_
from tiny_language_models import llama, train_under, true_drift, with_lora, written_by
from torch import nn

import layerkeep as lk
from layerkeep.curvature.fisher import adapted_layers

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")


def adapted(model=None, seed=0, **options):
    return with_lora(model or perceptron(), seed, target_modules=["0", "2"], **options)


def consolidated(model, **settings):
    keeper = lk.Keeper(model, **settings)
    keeper.consolidate(task(0))
    return keeper


def partial_traces(model, name, inputs):
    """Of the exact Fisher of a plain model's weight, from one sample and one class at a time."""
    weight, left, right = model.get_parameter(name), 0, 0
    for row in inputs:
        for log_probability in model(row).log_softmax(0):
            (gradient,) = torch.autograd.grad(log_probability, weight, retain_graph=True)
            share = log_probability.exp().detach() / len(inputs)
            left, right = left + share * gradient @ gradient.T, right + share * gradient.T @ gradient
    return left, right


def truncated(matrix, rank):
    values, vectors = torch.linalg.eigh(matrix)
    values[:-rank] = values[:-rank].mean()
    return vectors * values @ vectors.T


@pytest.mark.parametrize("rank", [64, 3])
@pytest.mark.parametrize("is_fresh", [True, False])
@pytest.mark.parametrize("size", [1, 16])
def test_the_penalty_is_the_kronecker_product_on_the_merged_weights(rank, is_fresh, size, monkeypatch):
    monkeypatch.setattr(adapted_layers, "RANK", rank)
    model = adapted(init_lora_weights=is_fresh)
    before = copy.deepcopy(model).merge_and_unload().requires_grad_()
    keeper = lk.Keeper(model, strength=1)
    keeper.consolidate(task(0, size=size), exact=True)
    assert keeper.penalty() == 0
    shift_(model, 0.3)
    after, expected = copy.deepcopy(model).merge_and_unload(), 0
    for name in ("0.weight", "2.weight"):
        left, right = (truncated(side, rank) for side in partial_traces(before, name, joined(task(0))[0]))
        change = after.get_parameter(name) - before.get_parameter(name)
        expected += 0.5 * (change.T @ left @ change @ right).trace().item() / left.trace().item()
    assert keeper.penalty().item() == pytest.approx(expected, rel=1e-4)
    assert set(keeper.structure.values()) == {"kronecker"}
    assert keeper.structure.keys() == {
        name for name, value in model.named_parameters() if value.requires_grad
    }


@pytest.mark.parametrize("decay", [1, 0.5])
def test_tasks_add_up_and_the_forecast_ignores_decay(decay):
    model = adapted()
    once, twice = consolidated(model, strength=1), consolidated(model, strength=1, decay=decay)
    twice.consolidate(task(0))
    shift_(model, 0.3)
    assert twice.penalty().item() == pytest.approx((1 + decay) * once.penalty().item(), rel=1e-4)
    assert twice.forecast().total == pytest.approx(once.forecast().total, rel=1e-4)


def gradient_of(value, weights):
    return torch.cat([part.flatten() for part in torch.autograd.grad(value, weights)])


@pytest.mark.parametrize(("optimizer", "rate"), [(torch.optim.SGD, 0.01), (torch.optim.Adam, 0.001)])
@pytest.mark.parametrize("is_fresh", [True, False])
def test_attach_rests_where_the_loss_and_the_penalty_balance(optimizer, rate, is_fresh):
    model, (inputs, targets) = adapted(init_lora_weights=is_fresh), joined(task(1))
    keeper = consolidated(model, strength=20, schedule=lk.Geometric(2))
    weights = [value for value in model.parameters() if value.requires_grad]

    def total():
        model.zero_grad()
        value = F.cross_entropy(model(inputs), targets) + keeper.penalty()
        value.backward()
        return value

    torch.optim.LBFGS(weights, max_iter=250, line_search_fn="strong_wolfe").step(total)
    optimizer = optimizer(weights, rate)
    with keeper.attach(optimizer):
        train(model, optimizer, [(inputs, targets)], 60)
    of_loss = gradient_of(F.cross_entropy(model(inputs), targets), weights)
    assert (of_loss + gradient_of(keeper.penalty(), weights)).norm() < 0.03 * of_loss.norm()


def test_under_sgd_each_factor_solves_its_implicit_step_exactly():
    model = adapted(init_lora_weights=False)
    keeper = consolidated(model, strength=50)
    shift_(model, 0.3)
    ups, downs = (
        [value for name, value in model.named_parameters() if key in name] for key in ("lora_B", "lora_A")
    )
    before = [nn.utils.parameters_to_vector(side).detach() for side in (ups, downs)]
    optimizer = torch.optim.SGD(ups + downs, 0.5)
    with keeper.attach(optimizer):
        optimizer.step()
    # A was pulled with the new B in place, and B with the old A.
    for side, start in ((downs, before[1]), (ups, before[0])):
        moved = nn.utils.parameters_to_vector(side) - start
        torch.testing.assert_close(moved, -0.5 * gradient_of(keeper.penalty(), side))
        nn.utils.vector_to_parameters(start, side)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam, torch.optim.RMSprop])
def test_strength_zero_is_plain_training_and_a_great_one_holds_the_predictions(optimizer):
    def outputs_after_training(strength):
        model = adapted()
        stepper = optimizer([value for value in model.parameters() if value.requires_grad], 0.005)
        if strength is not None:
            consolidated(model, strength=strength).attach(stepper)
        train(model, stepper, task(1), 30)
        return model(task(0)[0][0]) - perceptron()(task(0)[0][0])

    plain = outputs_after_training(None)
    assert torch.equal(outputs_after_training(0), plain)
    assert outputs_after_training(1e9).norm() < 0.2 * plain.norm()


@pytest.mark.parametrize("route", ["same keeper", "state from before the merge", "bare model", "bfloat16"])
def test_the_penalty_outlasts_merging_and_a_new_adapter(route):
    model = adapted(init_lora_weights=False)
    keeper = consolidated(model)
    shift_(model, 0.3)
    expected, state = keeper.penalty().item(), keeper.state_dict()
    merged = model.merge_and_unload()
    if route != "same keeper":
        merged = copy.deepcopy(merged).to(torch.bfloat16 if route == "bfloat16" else torch.float64)
    second = adapted(merged, seed=1, r=3)
    if route != "same keeper":
        keeper = lk.Keeper(merged if route == "bare model" else second)
        keeper.load_state_dict(state)
    assert keeper.penalty().item() == pytest.approx(expected, rel=1e-4)
    if route != "bfloat16":
        optimizer = torch.optim.Adam([value for value in second.parameters() if value.requires_grad], 0.02)
        keeper.strength = 1e3
        with keeper.attach(optimizer):
            train(second, optimizer, task(1), 40)
        assert keeper.penalty() / 1e3 < 0.5 * expected / 3


def test_merging_in_place_and_unmerging_change_nothing():
    model = adapted()
    keeper = consolidated(model)
    shift_(model, 0.3)
    expected = keeper.forecast().total
    for change in (model.merge_adapter, model.unmerge_adapter):
        change()
        assert keeper.forecast().total == pytest.approx(expected)


def test_a_merge_that_the_keeper_did_not_see_is_named():
    model = adapted()
    state = consolidated(model).state_dict()
    shift_(model, 0.3)
    keeper = lk.Keeper(adapted(model.merge_and_unload()))
    with pytest.warns(lk.LayerkeepWarning, match="base weights.*changed"):
        keeper.load_state_dict(state)


@pytest.mark.parametrize("start", [True, "pissa"])
def test_an_adapter_added_after_consolidation_is_protected_by_its_layers_curvature(start):
    model = llama()
    text = list(written_by(model))
    keeper, free = lk.Keeper(model, strength=10), with_lora(llama(), init_lora_weights=start)
    keeper.consolidate(text)
    model = with_lora(model, init_lora_weights=start)
    assert keeper.forecast().total < 1e-6
    train_under(keeper, model)
    train_under(consolidated_on(free, text, strength=0), free)
    drift = true_drift(llama(), model, text)
    assert drift < 0.2 * true_drift(llama(), free, text)
    forecast = keeper.forecast().total
    assert drift / 5 < forecast < 5 * drift
    model.merge_and_unload()
    assert keeper.forecast().total == pytest.approx(forecast, rel=1e-3)


def consolidated_on(model, data, **settings):
    keeper = lk.Keeper(model, **settings)
    keeper.consolidate(data)
    return keeper


def test_an_adapter_on_a_layer_without_curvature_is_named():
    model = with_lora(perceptron(), target_modules=["0"])
    keeper = consolidated(model)
    adapted(model.merge_and_unload())
    with pytest.warns(lk.LayerkeepWarning, match=r"2\.lora_A.*held near"):
        keeper.penalty()


@pytest.mark.parametrize("settings", [{"importance": "fisher"}, {"importance": "mas"}, {"anchor": "each"}])
def test_a_factor_before_one_that_is_still_zero_has_an_importance(settings):
    keeper = consolidated(model := adapted(), **settings)
    shift_(model.base_model.model[2].lora_A, 0.1)
    assert keeper.penalty() > 0


class Int8Linear(nn.Linear):
    """A frozen layer whose weight cannot be read as numbers, as with the quantisation libraries."""

    def __init__(self, layer):
        super().__init__(layer.in_features, layer.out_features, dtype=torch.float64)
        self.weight = nn.Parameter((200 * layer.weight).round().to(torch.int8), requires_grad=False)
        self.bias, self.support_avx512bf16_for_cpu = layer.bias, True

    def forward(self, inputs):
        assert self.training or inputs.requires_grad, "bitsandbytes would repack the weight for inference"
        return F.linear(inputs, self.weight.to(inputs) / 200, self.bias)


def test_a_quantised_base_gives_the_penalty_of_the_weights_that_it_stands_for():
    quantised, plain = adapted(), adapted()
    for one, other in zip(quantised.base_model.model[:3:2], plain.base_model.model[:3:2], strict=True):
        one.base_layer = Int8Linear(one.base_layer)
        other.base_layer.weight.data = one.base_layer.weight.double() / 200
    keepers = [consolidated(model) for model in (quantised, plain)]
    for model in (quantised, plain):
        shift_(model.eval(), 0.3)
    assert keepers[0].penalty().item() == pytest.approx(keepers[1].penalty().item())


@pytest.mark.parametrize(("inputs", "outputs"), [(1500, 70), (40, 1200)])
def test_the_state_has_the_documented_size(inputs, outputs):
    def documented(rank):
        sides = sum(size * min(size, 64) + min(size, 64) + 1 for size in (inputs, outputs))
        return sides + 4 * outputs + 2 * rank * (inputs + outputs)

    model = with_lora(nn.Sequential(nn.Linear(inputs, outputs)), r=4, target_modules=["0"])
    keeper = lk.Keeper(model)
    for rank in (0, 4):
        keeper.consolidate([(torch.randn(90, inputs), torch.randint(outputs, (90,)))])
        keeper.forecast()
        numbers = sum(value.numel() for value in keeper.state_dict().values() if value.is_floating_point())
        assert numbers == documented(rank)
        shift_(model, 0.1)


def test_another_models_state_is_refused():
    state = consolidated(adapted()).state_dict()
    with pytest.raises(lk.LayerkeepError, match="shape"):
        lk.Keeper(adapted(perceptron(width=9))).load_state_dict(state)


def test_probes_and_penalty_hold_a_language_model_through_two_adapters():
    def drift_after_two_adapters(strength):
        model = with_lora(llama())
        keeper = consolidated_on(model, written_by(model, 120), strength=strength)
        train_under(keeper, model)
        model = with_lora(model.merge_and_unload(), seed=1)
        train_under(keeper, model)
        drift = true_drift(llama(), model, written_by(llama(), 100, seed=4))
        assert keeper.forecast().total == pytest.approx(drift, rel=0.3)
        return drift

    assert drift_after_two_adapters(3) < 0.2 * drift_after_two_adapters(0)
