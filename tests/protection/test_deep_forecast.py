import math
import warnings

import pytest
import torch
from keeper_cases import assert_identical, consolidated, divergence, joined, task, train, weights_of
from keeper_oracles import batched
from torch import nn

import layerkeep as lk
from layerkeep.protection import consolidation
from layerkeep.protection.deep_calibration import concert_drift

pytestmark = pytest.mark.filterwarnings("ignore:The model fits this data")


class Deep(nn.Module):
    """Residual layers on the mean of some tokens, or on a vector."""

    def __init__(self, blocks=12, tokens=False):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Embedding(40, 16) if tokens else nn.Linear(6, 16)
        self.middle = nn.ModuleList(nn.Linear(16, 16) for _ in range(blocks - 2 + tokens))
        self.head = nn.Linear(16, 3)
        self.double()

    def forward(self, inputs):
        states = self.first(inputs) if inputs.is_floating_point() else self.first(inputs).mean(1)
        for layer in self.middle:
            states = states + 0.3 * layer(states).tanh()
        return self.head(states)


def texts(seed, samples):
    ids = torch.randint(40, (samples, 5), generator=torch.Generator().manual_seed(seed))
    return batched(ids, ((ids + seed) % 3).mode(1).values, 16)


def overfitted():
    model = Deep()
    train(model, torch.optim.Adam(model.parameters(), 0.02), task(0), 150)
    return model


def factor(model, data):
    return consolidated(model, data)._protector.memory.concert_factor


def leave_uncorrected(monkeypatch):
    monkeypatch.setattr(consolidation, "concert_factor", lambda *_: None)


@pytest.mark.parametrize("strength", [0, None])
@pytest.mark.parametrize("draw", [task, texts])
def test_an_overfitted_deep_network_is_forecast_within_three_times(draw, strength):
    model, old = Deep(tokens=draw is texts), draw(0, 512)
    train(model, torch.optim.Adam(model.parameters(), 0.01), old[:3], 60)
    keeper, (held_out, _) = consolidated(model, old[:3], strength=strength), joined(old[3:])
    before, optimizer = model(held_out), torch.optim.Adam(model.parameters(), 0.003)
    with keeper.attach(optimizer):
        train(model, optimizer, draw(1, 64), 8)
    drift, forecast = divergence(before, model(held_out)), keeper.forecast()
    assert drift > 0.02
    assert drift / 3 < forecast.total < drift * 3
    assert forecast.total == pytest.approx(sum(forecast.layers.values()))


def test_a_shallow_network_is_left_alone():
    assert factor(Deep(9), task(0)) is None
    assert factor(Deep(10), task(0)) > 0


def test_batching_changes_nothing():
    whole, split = (factor(Deep(), task(0, 40, size)) for size in (40, 7))
    assert whole > 0
    assert whole == pytest.approx(split, rel=1e-5)


def test_the_trials_leave_the_model_and_the_random_state_alone():
    model = Deep()
    weights, state = weights_of(model), torch.get_rng_state()
    consolidated(model)
    assert_identical(weights_of(model), weights)
    assert_identical(torch.get_rng_state(), state)


def test_the_correction_is_saved(tmp_path, monkeypatch):
    model = overfitted()
    keeper = consolidated(model)
    keeper.save(tmp_path / "state")
    leave_uncorrected(monkeypatch)
    uncorrected = consolidated(model)
    train(model, torch.optim.Adam(model.parameters(), 0.001), task(1), 4)
    assert lk.Keeper.load(tmp_path / "state", model).forecast() == keeper.forecast()
    assert keeper.forecast().total > uncorrected.forecast().total


def test_terms_in_concert_add_their_roots_and_large_drifts_grow_linearly():
    assert concert_drift([1, 4, 9], 0.5, is_gaussian=True) == 18
    assert concert_drift([1, 4, 9], 0.5, is_gaussian=False) == pytest.approx(math.sqrt(37) - 1)
    assert concert_drift([1e-20], 1, is_gaussian=False) == pytest.approx(1e-20, rel=1e-9, abs=0)


def test_half_precision_gives_about_the_same_factor():
    inputs, targets = joined(task(0, 64))
    half = factor(Deep().bfloat16(), [(inputs.bfloat16(), targets)])
    assert half == pytest.approx(factor(Deep(), [(inputs, targets)]), rel=0.3)


def test_only_data_that_is_fitted_too_closely_gives_a_warning():
    with warnings.catch_warnings(action="error"):
        consolidated(Deep())
    with pytest.warns(lk.LayerkeepWarning, match="probes="):
        consolidated(overfitted())


def test_on_such_data_a_budget_keeps_a_wider_margin():
    model = overfitted()
    cautious = consolidated(model, budget=0.1)._protector.memory.concert_factor
    assert cautious == pytest.approx(3 * factor(model, task(0)))
