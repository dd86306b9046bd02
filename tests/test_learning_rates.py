import pytest
import torch
from torch import nn

import layerkeep as lk


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, [0.1, 0.1, 0.1]),
        ({"schedule": lk.Geometric(2)}, [0.1, 0.2, 0.4]),
        ({"schedule": lk.Linear(0.2)}, [0.1, 0.1 / 0.6, 0.5]),
        ({"schedule": lk.Step(2, 0.01)}, [0.1, 0.1, 10]),
        ({"schedule": {"2": 4}}, [0.1, 0.025, 0.1]),
        ({"schedule": lk.Measured(0.5), "eigenvalues": {"0": 36, "2": 4, "4": 1}}, [0.1 / 3, 0.1, 0.2]),
        ({"schedule": lk.Measured(1), "eigenvalues": {"0": 3, "2": 0, "4": 1}}, [0.1 / 1.5, 0.1, 0.2]),
    ],
)
def test_each_layer_steps_at_the_rate_over_its_weight(model, options, rates):
    optimizer = torch.optim.SGD(lk.parameter_groups(model, 0.1, **options))
    before = [parameter.clone() for parameter in model.parameters()]
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    for place, (old, new) in enumerate(zip(before, model.parameters(), strict=True)):
        torch.testing.assert_close(old - new, torch.full_like(old, rates[place // 2]))


def test_a_profile_fits_and_frozen_layers_are_left_out(model):
    model[0].requires_grad_(False)
    found = lk.profile(model, [(torch.randn(8, 3), torch.randint(2, (8,)))]).eigenvalues
    first, last = lk.parameter_groups(model, 0.1, schedule=lk.Measured(1), eigenvalues=found)
    assert (first["name"], last["name"]) == ("2", "4")
    assert first["lr"] / last["lr"] == pytest.approx(found["4"] / found["2"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr must be"),
        ({"schedule": lk.Linear(0)}, "infinite learning rate"),
        ({"schedule": lk.Measured(1)}, "go together"),
        ({"eigenvalues": {"0": 1}}, "go together"),
        ({"schedule": lk.Measured(1), "eigenvalues": {"stem": 1}}, "Unknown layer 'stem'"),
        ({"schedule": lk.Measured(1), "eigenvalues": {"0": float("nan")}}, "finite"),
    ],
)
def test_a_mistake_is_named(model, options, message):
    with pytest.raises(lk.LayerkeepError, match=message):
        lk.parameter_groups(model, **{"lr": 0.1} | options)
