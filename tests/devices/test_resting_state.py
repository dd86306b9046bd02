"""A state that rests on the CPU, or in bfloat16."""

import copy

import pytest
import torch
from device_cases import (
    OPTIMIZERS,
    PROTECTIONS,
    assert_moved_alike,
    protected,
    task,
    train,
    trainable,
    trained,
    weights,
)
from keeper_cases import assert_identical
from keeper_oracles import shift_
from sharded_cases import bytes_held

import layerkeep as lk

MORE = {"budget": {"budget": 0.003}, "bfloat16 weights": {"dtype": torch.bfloat16, "importance": "fisher"}}


@pytest.mark.parametrize("protection", ["kronecker", "fisher", "lora and probes", *MORE])
def test_resting_on_the_cpu_changes_nothing(protection, device, tolerance):
    (found, keeper), (expected, reference) = (
        trained(device, steps=10, state_device=place, **(PROTECTIONS | MORE)[protection])
        for place in ("cpu", None)
    )
    assert_moved_alike(found, expected, tolerance)
    assert keeper.forecast().total == pytest.approx(reference.forecast().total, rel=10 * tolerance)


@pytest.mark.parametrize("protection", ["kronecker", "fisher", "lora"])
def test_none_of_a_resting_state_stays_on_the_device(protection, device):
    model, keeper = protected(device, state_device="cpu", **PROTECTIONS[protection])
    optimizer, protector = OPTIMIZERS["adam"](trainable(model)), keeper._protector
    with keeper.attach(optimizer):
        train(model, optimizer, 3)
        tensors = [tensor for kind in protector.training.tensors().values() for tensor in kind.values()]
        tensors += [tensor for term in protector.memory.terms for tensor in (term.anchor, term.values)]
        tensors += [term.curvature.inputs.vectors for term in protector.memory.adapters]
        assert {tensor.store.kept.device.type for tensor in tensors} == {"cpu"}


@pytest.mark.parametrize("importance", ["kronecker", "fisher", "l2"])
def test_measuring_in_turns_gives_the_same_penalty_and_gradient(importance, device, monkeypatch):
    monkeypatch.setattr("layerkeep.protection.placement._FEWEST_WEIGHTS_A_TURN", 1)

    def penalty(place):
        model, keeper = protected(device, importance=importance, state_device=place, anchor="each")
        assert len(keeper._protector.binding.placement.turns(dict(model.named_parameters()))) == (
            4 if place else 1
        )
        shift_(model, 0.01)
        keeper.consolidate(task(2, 1))
        shift_(model, 0.01, seed=1)
        return (value := keeper.penalty()), torch.autograd.grad(value, trainable(model))

    torch.testing.assert_close(penalty("cpu"), penalty(None), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("protection", "optimizer"),
    [("kronecker", "adam"), ("kronecker", "sgd"), ("fisher", "sgd"), ("lora", "adam")],
)
def test_resting_in_bfloat16_takes_less_memory_and_changes_little(protection, optimizer, device):
    (found, keeper), (expected, reference) = (
        trained(device, optimizer, 12, state_dtype=dtype, **PROTECTIONS[protection])
        for dtype in (torch.bfloat16, None)
    )
    assert_moved_alike(found, expected, 0.01)
    assert keeper.forecast().total == pytest.approx(reference.forecast().total, rel=0.02)
    assert bytes_held(keeper._protector.memory) < 0.77 * bytes_held(reference._protector.memory)


def test_rounded_bases_do_not_stretch_weights_that_nothing_moves(device, tmp_path):
    """Also once the state is loaded in float32."""
    model, keeper = protected(device, state_dtype=torch.bfloat16, strength=1e-9)
    assert keeper.forecast().total == 0
    keeper.save(tmp_path / "state")
    start = weights(model)
    shift_(model, 0.1)
    moved, optimizer = weights(model) - start, OPTIMIZERS["sgd"](trainable(model))
    with lk.Keeper.load(tmp_path / "state", model).attach(optimizer):
        for _ in range(20):
            optimizer.step()
    assert_moved_alike(weights(model) - start, moved, 5e-4)


def test_a_resting_run_resumes_exactly(device):
    resting = {"state_device": "cpu", "state_dtype": torch.bfloat16}
    model, keeper = protected(device, **resting)
    optimizer = OPTIMIZERS["adam"](trainable(model))
    with torch.backends.cudnn.flags(enabled=True, deterministic=True), keeper.attach(optimizer):
        train(model, optimizer, 9)
        saved = copy.deepcopy([part.state_dict() for part in (model, optimizer, keeper)])
        ends = []
        for _ in range(2):
            train(model, optimizer, 4)
            ends.append(weights(model))
            for part, state in zip((model, optimizer, keeper), copy.deepcopy(saved), strict=True):
                part.load_state_dict(state)
    assert_identical(*ends)


@pytest.mark.parametrize("option", [{"state_device": "disk"}, {"state_dtype": torch.float16}])
def test_other_places_are_refused(option):
    with pytest.raises(lk.LayerkeepError, match=next(iter(option))):
        lk.Keeper(torch.nn.Linear(2, 2), **option)
