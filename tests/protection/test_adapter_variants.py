"""The ways in which people use PEFT, beyond one plain LoRA adapter."""

import copy
import math

import pytest
import torch
import transformers
from keeper_cases import consolidated, perceptron, task, train
from keeper_oracles import gradients, shift_
from peft import IA3Config, get_peft_model
from tiny_language_models import (
    adam,
    counting,
    llama,
    lora,
    protected,
    train_under,
    true_drift,
    with_lora,
    written_by,
)
from tiny_language_models import train as train_on_text

import layerkeep as lk

pytestmark = [
    pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]


def with_head(model, **options):
    return with_lora(model, target_modules=["0", "2"], modules_to_save=["4"], **options)


def head_of(model, adapter="default"):
    return model.base_model.model[4].modules_to_save[adapter]


def penalty_for_moving(keeper, head):
    before = keeper.penalty()
    shift_(head, 0.2)
    return (keeper.penalty() - before).item()


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_a_head_that_peft_copies_keeps_its_protection(is_reloaded):
    plain, model = perceptron(), perceptron()
    expected, keeper = penalty_for_moving(consolidated(plain), plain[4]), consolidated(model)
    model = with_head(model)
    if is_reloaded:
        state, keeper = keeper.state_dict(), lk.Keeper(model)
        keeper.load_state_dict(state)
    assert penalty_for_moving(keeper, head_of(model)) == pytest.approx(expected)
    keeper.consolidate(task(1))
    assert keeper.penalty() == 0
    assert penalty_for_moving(keeper, head_of(model)) > expected
    expected = keeper.penalty().item()
    model.merge_and_unload()
    assert keeper.penalty().item() == pytest.approx(expected)


def test_the_protection_passes_to_the_active_adapter_and_its_head():
    model = with_head(perceptron())
    keeper = consolidated(model)
    expected = penalty_for_moving(keeper, head_of(model))
    model.add_adapter("second", lora(r=3, target_modules=["0", "2"], modules_to_save=["4"]))
    model.set_adapter("second")
    assert keeper.penalty() == 0
    assert penalty_for_moving(keeper, head_of(model, "second")) == pytest.approx(expected)
    shift_(model, 0.1)
    assert all(gradient.any() for gradient in gradients(model, keeper.penalty()).values())
    with model.disable_adapter():
        assert keeper.forecast().total == 0
    model.set_adapter("default")
    assert keeper.penalty().item() == pytest.approx(expected)


def test_a_head_outlasts_a_merge_in_another_process():
    model = with_head(perceptron())
    keeper = consolidated(model)
    shift_(model, 0.1)
    expected, state = keeper.penalty().item(), keeper.state_dict()
    merged = copy.deepcopy(model.merge_and_unload())
    config = lora(target_modules=["0", "2"], modules_to_save=["4"])
    for model in (merged, get_peft_model(copy.deepcopy(merged), config, "second")):
        keeper = lk.Keeper(model)
        keeper.load_state_dict(state)
        assert keeper.penalty().item() == pytest.approx(expected)


def test_an_adapter_is_merged_and_another_added_while_attached():
    model = with_lora(perceptron(), target_modules=["0", "2"])
    keeper, optimizer = consolidated(model), adam(model)
    with keeper.attach(optimizer):
        train(model, optimizer, task(1), 8)
        before = keeper.forecast().total
        model = with_lora(model.merge_and_unload(), r=3, target_modules=["0", "2"])
        optimizer.add_param_group({"params": [value for value in model.parameters() if value.requires_grad]})
        assert keeper.forecast().total == pytest.approx(before)
        keeper.strength = 1e3
        train(model, optimizer, task(1), 20)
    assert keeper.forecast().total < 0.5 * before


def test_another_kind_of_adapter_on_a_frozen_layer_is_refused():
    model = perceptron()
    model[0].requires_grad_(False)
    keeper = consolidated(model)
    get_peft_model(model, IA3Config(target_modules=["0"], feedforward_modules=[]))
    with pytest.raises(lk.LayerkeepError, match=r"ia3.*nothing that trains"):
        keeper.penalty()


def gpt2():
    sizes = {"vocab_size": 40, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    torch.manual_seed(0)
    config = transformers.GPT2Config(**sizes, initializer_range=0.3, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def one_block():
    return llama(num_hidden_layers=1)


VARIANTS = {
    "Conv1D": (gpt2, {}),
    "DoRA": (one_block, {"use_dora": True}),
    "rsLoRA": (one_block, {"use_rslora": True}),
    "tied head": (gpt2, {"modules_to_save": ["lm_head"]}),
}


@pytest.mark.parametrize(
    ("variant", "is_added_later"),
    [*((name, False) for name in VARIANTS), ("Conv1D", True), ("tied head", True)],
)
def test_a_variant_is_held_by_the_penalty_alone(variant, is_added_later):
    base, options = VARIANTS[variant]
    model, free, text = base(), with_lora(base(), **options), list(written_by(base(), 24))
    model = model if is_added_later else with_lora(model, **options)
    keeper = lk.Keeper(model, strength=30)
    keeper.consolidate(text)
    model = with_lora(model, **options) if is_added_later else model
    train_under(keeper, model, 8)
    train_on_text(free, adam(free), counting(8))
    drift = true_drift(base(), model, text)
    assert drift < 0.2 * true_drift(base(), free, text)
    assert drift / 6 < keeper.forecast().total < 6 * drift


@pytest.mark.parametrize("kind", ["measured", "explicit"])
def test_schedules_weigh_adapters_and_probes_through_a_second_task(kind):
    model = with_lora(llama(), target_modules=["v_proj"])
    keeper = protected(model, schedule=lk.Measured(1) if kind == "measured" else None)
    first, second = keeper.layer_weights
    if kind == "explicit":
        keeper.schedule = {first: 1e4, second: 0}
    assert keeper.layer_weights[first] != keeper.layer_weights[second]
    train_under(keeper, model, 6)
    shares = keeper.forecast().layers
    assert kind == "measured" or shares[first] < 0.01 * shares[second]
    keeper.consolidate(written_by(model, 12))
    assert keeper.forecast().total < 1e-6
    train_under(keeper, model, 2)
    assert keeper.forecast().measured


@pytest.mark.parametrize("probes", [0, 1, 2])
def test_a_model_that_has_diverged_is_not_said_to_have_no_drift(probes):
    model = with_lora(perceptron(), target_modules=["0"])
    keeper, optimizer = lk.Keeper(model), adam(model)
    keeper.consolidate(task(0), probes=probes)
    with keeper.attach(optimizer):
        train(model, optimizer, task(1), 2)
    assert keeper.forecast().total > 0
    shift_(model, math.nan)
    if probes:
        with pytest.raises(lk.LayerkeepError, match="NaN"):
            keeper.forecast()
    else:
        assert math.isnan(keeper.forecast().total)


def test_a_compiled_model_is_protected_and_compiled_once():
    model, graphs = with_lora(perceptron(), target_modules=["0", "2"]), []
    keeper, optimizer = lk.Keeper(model, strength=100), adam(model)
    keeper.consolidate(task(0), probes=8)
    compiled = torch.compile(model, backend=lambda graph, _inputs: graphs.append(graph) or graph)
    with keeper.attach(optimizer):
        train(compiled, optimizer, task(1), 6)
    assert len(graphs) == 1
    assert keeper._protector.training.probes_used > 0
    assert keeper.forecast().total < 1e-3
