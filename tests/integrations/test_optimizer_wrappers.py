"""Accelerate, GradScaler and optimizer subclasses all give the update of a plain loop."""

import pytest
import torch
import trainer_cases as cases
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from trainer_cases import PROTECTIONS, after_old_task, weights

import layerkeep as lk

STEPS = 13


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    # Accelerate keeps one state for the process, and refuses another precision while it stands.
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_accelerate_with_accumulation(protection):
    expected, _ = cases.by_plain_loop(protection, cases.batches(2, STEPS))
    model, keeper = after_old_task(protection)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model, optimizer = accelerator.prepare(model, cases.adam(model))
    with keeper.attach(optimizer):
        for batch in cases.batches(2, 4 * STEPS, size=2):
            with accelerator.accumulate(model):
                accelerator.backward(model(*batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(weights(model), weights(expected))


def test_accelerate_saves_and_loads_a_registered_keeper(tmp_path):
    data = cases.batches(2, 19)
    expected, _ = cases.by_plain_loop("kronecker", data)
    for is_resumed in (False, True):
        model = cases.Network().double()
        model, keeper = (model, lk.Keeper(model)) if is_resumed else after_old_task("kronecker")
        accelerator = Accelerator(cpu=True)
        model, optimizer = accelerator.prepare(model, cases.adam(model))
        accelerator.register_for_checkpointing(keeper)
        with keeper.attach(optimizer):
            if is_resumed:
                accelerator.load_state(tmp_path)
                cases.train(model, optimizer, data[STEPS:])
            else:
                cases.train(model, optimizer, data[:STEPS])
                accelerator.save_state(tmp_path)
    assert torch.equal(weights(model), weights(expected))


@pytest.mark.parametrize("importance", ["kronecker", "empirical-fisher"])
def test_consolidates_a_model_that_accelerate_runs_under_autocast(importance):
    model, data = cases.Network(), cases.batches(1, 6, dtype=torch.float32)
    full, mixed = lk.Keeper(model, importance=importance), lk.Keeper(model, importance=importance)
    full.consolidate(data)
    Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    mixed.consolidate(data)
    cases.train(model, cases.adam(model), cases.batches(2, 3, dtype=torch.float32))
    assert cases.penalty(mixed) == pytest.approx(cases.penalty(full), rel=0.03)


OPTIMIZERS = {
    "fused AdamW": lambda model: torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True),
    "AdamW": cases.adam,
    "fused Adagrad": lambda model: torch.optim.Adagrad(model.parameters(), lr=1e-2, fused=True),
}


@pytest.mark.parametrize("protection", PROTECTIONS)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_grad_scaler_and_its_skipped_steps_change_nothing(protection, name, unscales_first):
    if (protection, name) == ("budget", "fused Adagrad"):
        pytest.skip("a budget needs SGD or Adam")
    data = cases.batches(2, 6, dtype=torch.float32)
    expected, expected_keeper = cases.by_plain_loop(protection, data, make_optimizer=OPTIMIZERS[name])
    model, keeper = after_old_task(protection, torch.float32)
    optimizer, scaler = OPTIMIZERS[name](model), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    with keeper.attach(optimizer):
        for batch in data:
            for overflow in (torch.inf, 1):
                optimizer.zero_grad()
                scaler.scale(model(*batch)["loss"] * overflow).backward()
                if unscales_first:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.update()
    torch.testing.assert_close(weights(model), weights(expected))
    if protection == "si":
        torch.testing.assert_close(cases.path_integral(keeper), cases.path_integral(expected_keeper))


@pytest.mark.parametrize("protection", ["kronecker", "fisher", "si"])
@pytest.mark.parametrize("base", [torch.optim.AdamW, torch.optim.RMSprop])
def test_a_subclass_that_calls_super_is_protected_once(protection, base):
    class Subclass(base):
        def step(self, closure=None):
            return super().step(closure)

    # The base class runs first, which is what makes its own step() fire the hooks too.
    expected, found = (
        cases.by_plain_loop(
            protection,
            cases.batches(2, 5),
            make_optimizer=lambda model, kind=kind: kind(model.parameters(), 1e-3),
        )[0]
        for kind in (base, Subclass)
    )
    assert torch.equal(weights(found), weights(expected))
