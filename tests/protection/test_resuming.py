"""Saving in the middle of a task, and weights that are loaded while a Keeper is attached."""

import copy
import os
import subprocess
import sys
from pathlib import Path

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

import layerkeep as lk

SETTINGS = {
    "kronecker": {},
    "budget": {"budget": 0.01},
    "online": {"importance": "fisher", "decay": 0.5, "anchor": "each"},
    "si": {"importance": "si"},
    "rwalk": {"importance": "rwalk"},
}
BREAK = 23  # between two Kronecker updates


def up_to_the_break(settings, optimizer):
    model = perceptron(100)
    keeper, stepper = lk.Keeper(model, **settings), OPTIMIZERS[optimizer](model)
    keeper.attach(stepper)
    if settings.get("importance") in ("si", "rwalk"):
        train(model, stepper, task(0), 3)
    keeper.consolidate(task(0))
    train(model, stepper, task(1), BREAK)
    return model, keeper, stepper


def finish(model, keeper, stepper):
    train(model, stepper, task(1), 9, first=BREAK)
    keeper.consolidate(task(1))
    train(model, stepper, task(2), 3)
    keeper.close()
    return weights_of(model)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_resumed_run_equals_an_unbroken_one(name, optimizer, tmp_path):
    model, keeper, stepper = up_to_the_break(SETTINGS[name], optimizer)
    keeper.save(tmp_path / "state")
    weights, moments = weights_of(model), copy.deepcopy(stepper.state_dict())
    unbroken = finish(model, keeper, stepper)

    model = perceptron(100)
    keeper, stepper = lk.Keeper.load(tmp_path / "state", model), OPTIMIZERS[optimizer](model)
    keeper.attach(stepper)
    model.load_state_dict(weights)
    stepper.load_state_dict(moments)
    assert_identical(finish(model, keeper, stepper), unbroken)


def resume_all(folder):
    for name in SETTINGS:
        model, saved = perceptron(100), torch.load(folder / f"{name}.pt")
        keeper, stepper = lk.Keeper.load(folder / name, model), OPTIMIZERS["adam"](model)
        model.load_state_dict(saved["model"])
        stepper.load_state_dict(saved["optimizer"])
        keeper.attach(stepper)
        torch.save(finish(model, keeper, stepper), folder / f"{name}.pt")


def test_another_process_goes_on_as_the_first_would_have(tmp_path):
    unbroken = {}
    for name, settings in SETTINGS.items():
        model, keeper, stepper = up_to_the_break(settings, "adam")
        keeper.save(tmp_path / name)
        torch.save({"model": model.state_dict(), "optimizer": stepper.state_dict()}, tmp_path / f"{name}.pt")
        unbroken[name] = finish(model, keeper, stepper)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, __file__, tmp_path], env=environment, check=True)
    assert_identical({name: torch.load(tmp_path / f"{name}.pt") for name in SETTINGS}, unbroken)


@pytest.mark.parametrize("weights_first", [False, True])
def test_rewinding_in_the_same_process_equals_an_unbroken_run(weights_first):
    unbroken = finish(*up_to_the_break({}, "adam"))
    model, keeper, stepper = up_to_the_break({}, "adam")
    parts = [model, stepper, keeper] if weights_first else [keeper, stepper, model]
    states = [copy.deepcopy(part.state_dict()) for part in parts]
    train(model, stepper, task(2), 5)
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    assert_identical(finish(model, keeper, stepper), unbroken)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("settings", [{}, {"importance": "fisher", "budget": 0.01}])
@pytest.mark.parametrize("end", [lk.Keeper.close, lambda keeper: keeper.consolidate(task(1))])
def test_the_best_epochs_weights_stay_as_they_were_loaded(optimizer, settings, end):
    model, keeper, stepper = up_to_the_break(settings, optimizer)
    best = weights_of(model)
    train(model, stepper, task(1), 3)
    assert keeper._protector.training.pulls.rates
    model.load_state_dict(best)
    end(keeper)
    assert_identical(weights_of(model), best)


@both_forms
def test_training_goes_on_from_loaded_weights_and_not_from_the_last_solution(importance):
    model = perceptron()
    keeper, stepper = consolidated(model, importance=importance), OPTIMIZERS["adam"](model)
    start = weights_of(model)
    keeper.attach(stepper)
    train(model, stepper, task(1), 60)
    far = keeper.forecast().total
    model.load_state_dict(start)
    train(model, stepper, task(1), 1)
    assert keeper.forecast().total < 0.02 * far


def test_clamping_the_weights_at_every_step_does_not_switch_protection_off():
    results = []
    for clamps in (False, True):
        model = perceptron(100)
        stepper = OPTIMIZERS["sgd"](model)
        consolidated(model).attach(stepper)
        for step in range(30):
            train(model, stepper, task(1), 1, first=step)
            with torch.no_grad():
                for parameter in model.parameters() if clamps else ():
                    parameter.clamp_(-100, 100)
        results.append(weights_of(model))
    assert_identical(*results)


def test_the_last_update_is_as_strong_after_a_scheduler_has_set_the_rate_to_0():
    def trained(last_rate):
        model = perceptron(100)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        with consolidated(model).attach(optimizer):
            train(model, optimizer, task(1), 23)
            optimizer.param_groups[0]["lr"] = last_rate
        return weights_of(model)

    torch.testing.assert_close(trained(0.0), trained(0.01), rtol=0, atol=0)


if __name__ == "__main__":
    resume_all(Path(sys.argv[1]))
