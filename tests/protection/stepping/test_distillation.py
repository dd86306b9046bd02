"""The KL term leaves the user's loop as it is."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from keeper_cases import perceptron, task
from keeper_oracles import gradients, shift_
from tiny_language_models import (
    adam,
    counting,
    llama,
    protected,
    train,
    train_under,
    trained_weights,
    true_drift,
    with_lora,
    written_by,
)

import layerkeep as lk

pytestmark = pytest.mark.filterwarnings("error::layerkeep.LayerkeepWarning")


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("clip", [1e9, 0.3])
def test_the_step_gains_the_gradient_of_the_divergence_by_the_schedules_weights(maximize, clip):
    model, (inputs, targets) = perceptron(), task(1)[0]
    keeper = lk.Keeper(model, importance="l2", strength=1e-12, distillation=0.5e12, schedule=lk.Geometric(2))
    keeper.consolidate(task(0), probes=2)
    probe = keeper.state_dict()["probes/0/training/0/batch.0"]
    shift_(model, 0.1)
    drift = gradients(
        model, F.kl_div(model(probe).log_softmax(1), perceptron()(probe).softmax(1), reduction="sum")
    )
    optimizer, sign = torch.optim.SGD(model.parameters(), 0.1, maximize=maximize), -1 if maximize else 1
    keeper.attach(optimizer)
    (sign * F.cross_entropy(model(inputs), targets)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
    expected = {
        name: value.detach() - 0.1 * (sign * value.grad + 0.5 * keeper.layer_weights[name[0]] * drift[name])
        for name, value in model.named_parameters()
    }
    optimizer.step()
    torch.testing.assert_close(dict(model.named_parameters()), expected)


def weights_after(loop, prepare=lambda model: None, **optimizer):
    model = with_lora(llama())
    keeper, optimizer = protected(model, distillation=10), adam(model, **optimizer)
    prepare(model)
    with keeper.attach(optimizer):
        loop(model, optimizer, counting(5))
    return trained_weights(model)


def accumulating(model, optimizer, batches):
    for tokens in batches:
        optimizer.zero_grad()
        for part in tokens.chunk(3):
            (model.train()(input_ids=part, labels=part).loss / 3).backward()
        optimizer.step()
        with torch.no_grad():
            model.eval()(input_ids=tokens)


def scaling(model, optimizer, batches):
    scaler = torch.amp.GradScaler("cpu")
    for tokens in batches:
        optimizer.zero_grad()
        scaler.scale(model.train()(input_ids=tokens, labels=tokens).loss).backward()
        scaler.step(optimizer)
        scaler.update()


def checkpointing(reentrant):
    return lambda model: model.gradient_checkpointing_enable({"use_reentrant": reentrant})


LOOPS = {
    "accumulation": lambda: weights_after(accumulating),
    "loss scaling": lambda: weights_after(scaling),
    "loss scaling, fused": lambda: weights_after(scaling, fused=True),
    "checkpointing": lambda: weights_after(train, checkpointing(False)),
    "reentrant checkpointing": lambda: weights_after(train, checkpointing(True)),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_the_update_is_that_of_a_plain_loop(loop):
    torch.testing.assert_close(LOOPS[loop](), weights_after(train), rtol=1e-2, atol=1e-3)


def test_probes_run_without_dropout_and_leave_the_modes_and_the_random_state():
    model = with_lora(llama(attention_dropout=0.5), lora_dropout=0.5)
    keeper, optimizer, tokens = protected(model), adam(model), counting(1)[0]
    keeper.attach(optimizer)
    model.train()(input_ids=tokens, labels=tokens).loss.backward()
    own, state = [value.grad.clone() for value in optimizer.param_groups[0]["params"]], torch.get_rng_state()
    optimizer.step()
    # At the anchor the term has no gradient, unless dropout disturbs the predictions.
    torch.testing.assert_close([value.grad for value in optimizer.param_groups[0]["params"]], own)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in model.modules())


def test_the_term_lowers_the_drift_and_no_weight_makes_it_diverge():
    def drift_at(distillation):
        model = with_lora(llama())
        optimizer = torch.optim.SGD([value for value in model.parameters() if value.requires_grad], 0.02)
        with protected(model, strength=1e-6, distillation=distillation * 1e6).attach(optimizer):
            train(model, optimizer, counting(20))
        return true_drift(llama(), model, written_by(llama(), seed=5))

    assert max(drift_at(5), drift_at(1e20)) < 0.7 * drift_at(0)


@pytest.mark.parametrize("settings", [{}, {"budget": 0.05}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(settings, dtype):
    model, batches = with_lora(llama()).to(dtype), counting(14)
    keeper, optimizer = protected(model, **settings), adam(model)
    keeper.attach(optimizer)
    train(model, optimizer, batches[:7])
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict(), keeper.state_dict()))
    train(model, optimizer, batches[7:])

    resumed = with_lora(llama(), seed=1).to(dtype)
    parts = resumed, adam(resumed), lk.Keeper(resumed)
    parts[2].attach(parts[1])
    for part, state in zip(parts, saved, strict=True):
        part.load_state_dict(state)
    train(resumed, parts[1], batches[7:])
    assert torch.equal(trained_weights(resumed), trained_weights(model))


def test_an_attached_model_can_be_pickled_and_no_hook_outlasts_the_block():
    model = llama()
    keeper = protected(model)
    with keeper.attach(adam(model)):
        pickle.dumps(model)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_bfloat16_base_under_float32_adapters_is_protected():
    def drift_at(**settings):
        model = with_lora(llama().bfloat16())
        train_under(protected(model, **settings), model, 20)
        return true_drift(llama().bfloat16(), model, written_by(llama(), seed=5))

    assert drift_at(strength=10) < 0.2 * drift_at(strength=0)


def test_a_step_that_overflows_in_float16_changes_nothing_and_training_goes_on():
    model, scaler = with_lora(llama()), torch.amp.GradScaler("cpu", init_scale=64)
    keeper, optimizer, tokens = protected(model), adam(model), counting(1)[0]
    keeper.attach(optimizer)
    for factor in (1, torch.inf, 1):
        before, used = trained_weights(model), keeper._protector.training.probes_used
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model.train()(input_ids=tokens, labels=tokens).loss
        scaler.scale(factor * loss).backward()
        scaler.step(optimizer)
        scaler.update()
        is_skipped = factor != 1
        assert torch.equal(trained_weights(model), before) == is_skipped
        assert (keeper._protector.training.probes_used == used) == is_skipped
    assert 0 < keeper.forecast().total < torch.inf


def test_the_term_is_checkpointed_where_training_is_and_its_gradient_stays_the_same():
    def step(is_checkpointed):
        model = with_lora(llama(num_hidden_layers=6, attention_dropout=0.5), init_lora_weights=False)
        keeper, sizes = protected(model, importance="probes"), []
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        optimizer = adam(model)
        with keeper.attach(optimizer):
            train(model, optimizer, counting(1))
            model(input_ids=counting(1)[0], labels=counting(1)[0]).loss.backward()
            with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
                optimizer.step()
        assert not any("forward" in vars(module) for module in model.modules())
        return sum(sizes), trained_weights(model)

    (few, weights), (many, expected) = step(True), step(False)
    assert few < many / 4
    torch.testing.assert_close(weights, expected)
