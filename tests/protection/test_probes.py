"""Probes measure the drift, and are stored only where that was asked for."""

import copy
import json
from collections import namedtuple

import pytest
import torch
from keeper_cases import OPTIMIZERS, assert_identical, divergence, joined, perceptron, task, train
from keeper_oracles import shift_
from tiny_language_models import llama, protected, train_under, true_drift, with_lora, written_by

import layerkeep as lk

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")


def document_of(keeper):
    return json.loads(bytes(keeper.state_dict()["layerkeep.document"].tolist()))


def stored_inputs(keeper, role, number=0):
    state = keeper.state_dict()
    return torch.cat(
        [state[key] for key in state if key.startswith(f"probes/{number}/{role}") and key.endswith("batch.0")]
    )


def with_probes(model, probes=12, **settings):
    keeper = lk.Keeper(model, **settings)
    keeper.consolidate(task(0), probes=probes)
    return keeper


@pytest.mark.parametrize("probes", [12, task(5, 12, 5)], ids=["a number", "batches"])
@pytest.mark.parametrize("importance", ["kronecker", "fisher", "l2"])
def test_the_forecast_is_the_divergence_on_the_measuring_probes(probes, importance):
    model = perceptron()
    keeper = with_probes(model, probes, importance=importance)
    assert keeper.forecast().total < 1e-12
    shift_(model, 0.5)
    inputs, forecast = stored_inputs(keeper, "measuring"), keeper.forecast()
    assert len(inputs) == 6
    assert forecast.measured
    assert forecast.total == pytest.approx(divergence(perceptron()(inputs), model(inputs)))
    assert sum(forecast.layers.values()) == pytest.approx(forecast.total)
    few = keeper.forecast(samples=2).total
    assert few == pytest.approx(divergence(perceptron()(inputs[:2]), model(inputs[:2])))


def test_probes_that_measure_neither_shape_the_importance_nor_are_trained_on():
    model, (inputs, targets) = perceptron(), joined(task(0))
    keeper = with_probes(model, importance="empirical-fisher")
    measuring, training = (stored_inputs(keeper, role) for role in ("measuring", "training"))
    is_probe = torch.isin(inputs[:, 0], torch.cat([measuring, training])[:, 0])
    assert is_probe.sum() == 12
    rest = lk.Keeper(model, importance="empirical-fisher")
    rest.consolidate([(inputs[~is_probe], targets[~is_probe])])

    seen, optimizer = [], OPTIMIZERS["sgd"](model)
    model.register_forward_pre_hook(lambda _, given: seen.append(given[0][:, 0]))
    with keeper.attach(optimizer):
        train(model, optimizer, task(1), 6)
    assert keeper.penalty().item() == pytest.approx(rest.penalty().item())
    assert torch.isin(training[:, 0], torch.cat(seen)).all()
    assert not torch.isin(measuring[:, 0], torch.cat(seen)).any()


def test_only_self_generated_text_gives_probes_unasked():
    own, model = with_probes(perceptron(), None), with_lora(llama())
    assert not own.forecast().measured
    assert not document_of(own)["holds_samples"]
    assert document_of(with_probes(perceptron()))["holds_samples"]
    assert protected(model).forecast().measured
    declined = lk.Keeper(model)
    declined.consolidate(written_by(model), probes=0)
    assert not declined.forecast().measured
    assert not document_of(declined)["holds_samples"]


def test_drift_counts_from_the_last_consolidation_and_is_a_mean_over_the_tasks():
    model = perceptron()
    keeper = with_probes(model)
    shift_(model, 0.5)
    keeper.consolidate(task(1), probes=4)
    second = copy.deepcopy(model)
    shift_(model, 0.3, seed=1)
    each = [
        divergence(second(rows), model(rows))
        for rows in (stored_inputs(keeper, "measuring", at) for at in (0, 1))
    ]
    assert keeper.forecast().total == pytest.approx(sum(each) / 2)
    keeper.consolidate(task(2))
    assert not keeper.forecast().measured


@pytest.mark.parametrize("adapt", [with_lora, lambda model: model], ids=["lora", "whole"])
def test_a_large_vocabularys_drift_is_measured_and_survives_saving(adapt, tmp_path):
    model = adapt(llama(600, tie_word_embeddings=True))
    text, keeper = written_by(model, 192), lk.Keeper(model, strength=0.01)
    keeper.consolidate(text)
    train_under(keeper, model)
    expected = true_drift(llama(600, tie_word_embeddings=True), model, text.held_out)
    assert keeper.forecast().total == pytest.approx(expected, rel=0.1)
    keeper.save(tmp_path / "state")
    loaded = lk.Keeper.load(tmp_path / "state", model)
    assert loaded.forecast() == keeper.forecast()
    assert_identical(loaded.state_dict(), keeper.state_dict())


def test_probes_with_their_own_forward_ask_for_it_after_a_load(tmp_path):
    Row = namedtuple("Row", "inputs targets notes")
    data = [Row(inputs, targets, {"names": ["a"] * len(inputs), "gain": 2.0}) for inputs, targets in task(0)]

    def forward(model, batch):
        assert batch.notes["names"] == ["a"] * len(batch.inputs)
        return model(batch.notes["gain"] * batch.inputs)

    model = perceptron()
    keeper = lk.Keeper(model)
    keeper.consolidate(data, forward=forward, probes=8)
    shift_(model, 0.3)
    keeper.save(tmp_path / "state")
    assert lk.Keeper.load(tmp_path / "state", model, forward=forward).forecast() == keeper.forecast()
    with pytest.raises(lk.LayerkeepError, match="forward="):
        lk.Keeper.load(tmp_path / "state", model).attach(OPTIMIZERS["sgd"](model))


@pytest.fixture(scope="module")
def long_texts():
    """To consolidate, and to check on. There are so many because these passages are short."""
    return written_by(llama(), 720), written_by(llama(), 200, seed=9)


@pytest.mark.parametrize("budget", [0.02, 0.1])
@pytest.mark.parametrize("adapt", [with_lora, lambda model: model], ids=["lora", "whole"])
def test_a_budget_holds_for_the_true_drift(budget, adapt, long_texts):
    model = adapt(llama())
    keeper = lk.Keeper(model, budget=budget)
    keeper.consolidate(long_texts[0])
    train_under(keeper, model, steps=60, rate=0.01)
    assert 0.5 * budget < true_drift(llama(), model, long_texts[1]) < 1.5 * budget


DATA = task(0)


@pytest.mark.parametrize(
    ("probes", "cause"),
    [
        (32, "Ask for fewer"),
        (-1, "whole number"),
        (0.2, "whole number"),
        (True, "whole number"),
        ([], "no samples"),
        (DATA, "the data itself"),
        (DATA[0], "single batch"),
        ([(DATA[0][0], DATA[0][1], object())], "cannot be saved"),
        ([(DATA[0][0] * torch.nan, DATA[0][1])], "NaN"),
    ],
)
def test_wrong_probes_are_named_and_change_nothing(probes, cause):
    keeper = lk.Keeper(perceptron())
    with pytest.raises(lk.LayerkeepError, match=cause):
        keeper.consolidate(DATA, probes=probes, forward=lambda model, batch: model(batch[0]))
    assert not keeper.tasks


@pytest.mark.parametrize(
    ("settings", "probes", "strength"), [({}, None, 0.3), ({}, 0, 1), ({"distillation": 0}, None, 1)]
)
def test_a_language_model_gets_a_stronger_penalty_without_the_kl_term(settings, probes, strength):
    model = with_lora(llama())
    keeper = lk.Keeper(model, **settings)
    keeper.consolidate(written_by(model, 12), probes=probes)
    assert keeper.strength == strength


def test_a_merged_model_that_is_loaded_with_all_weights_trainable_is_measured_without_alarm():
    model = with_lora(llama())
    keeper = protected(model)
    train_under(keeper, model, 2)
    state, drift = keeper.state_dict(), keeper.forecast().total
    loaded = lk.Keeper(model.merge_and_unload().requires_grad_())
    loaded.load_state_dict(state)
    assert loaded.forecast().total == pytest.approx(drift, rel=1e-3)


def test_a_deep_language_model_gets_a_stronger_default():
    model = with_lora(llama(num_hidden_layers=9), target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    keeper = lk.Keeper(model)
    keeper.consolidate(written_by(model, 6))
    assert keeper.strength == pytest.approx(0.3 * 0.04 * 36)
