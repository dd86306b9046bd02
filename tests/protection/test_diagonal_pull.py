import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from keeper_oracles import looped_importance, stored
from torch import nn

import layerkeep as lk
from layerkeep.protection.diagonal_pull import pull_diagonal_
from layerkeep.protection.step_sizes import StepSize
from layerkeep.protection.terms import Term


def by_formula(weights, term, strength, size):
    inertia = 1.0 if size.second_moment is None else size.second_moment.sqrt() + size.epsilon
    stiffness = strength * size.rate * term.values
    return (inertia * weights + stiffness * term.centre) / (inertia + stiffness)


@pytest.mark.parametrize("shape", [(), (5,), (600_000,), (1100, 500), (6, 4, 3, 3), (800, 700, 5)])
@pytest.mark.parametrize("has_moment", [False, True])
def test_equals_the_formula_whole_in_pieces_and_in_a_box(shape, has_moment):
    weights, anchor, values, moment = (torch.rand(shape) for _ in range(4))
    moment[moment < 0.2] = 0
    if len(shape) > 2:
        values[..., 0], values[..., 2:], values[:, :, 0] = 0, 0, 0
    term, size = Term(("weight",), anchor, values), StepSize(0.1, 0.9, moment if has_moment else None, 1e-3)
    expected = by_formula(weights, term, 7.0, size)
    pull_diagonal_(weights, term, 7.0, size)
    torch.testing.assert_close(weights, expected)


@pytest.mark.parametrize("strength", [1e-40, 1e-20, 1e20, 1e300])
def test_stays_finite_with_no_importance_no_moment_and_no_epsilon(strength):
    weights, term = torch.ones(2), Term(("weight",), torch.zeros(2), torch.tensor([0.0, 1.0]))
    pull_diagonal_(weights, term, strength, StepSize(0.1, 0.9, torch.zeros(2), 0.0))
    assert weights[0] == 1
    assert 0 <= weights[1] <= 1


def test_follows_a_term_that_moves_and_lets_a_dropped_one_go():
    term, size = Term(("weight",), torch.zeros(3), torch.ones(3)), StepSize(1.0, 0.0)
    for weights in (torch.ones(3), torch.ones(3, dtype=torch.float64)):
        term.follow(weights)
        pull_diagonal_(weights, term, 1.0, size)
        assert weights.tolist() == [0.5] * 3
    values = weakref.ref(term.values)
    del term
    gc.collect()
    assert values() is None


@given(
    st.integers(1, 3).flatmap(lambda axes: st.lists(st.integers(1, 3), min_size=axes, max_size=axes)),
    st.integers(1, 4),
    st.integers(1, 3),
    st.integers(1, 2),
    st.sampled_from([1, 2]),
    st.sampled_from(["empirical-fisher", "mas"]),
)
def test_maps_smaller_than_the_kernel_equal_the_loop(extent, kernel, stride, dilation, groups, importance):
    torch.manual_seed(0)
    convolution = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(extent) - 1]
    inputs, targets = torch.randn(5, 4, *extent, dtype=torch.float64), torch.randint(3, (5,))
    model = nn.Sequential(
        convolution(4, 6, kernel, stride, dilation * (kernel // 2), dilation, groups), nn.Flatten()
    )
    model.append(nn.Linear(model.double()(inputs).shape[1], 3)).double()
    keeper = lk.Keeper(model, importance=importance)
    keeper.consolidate([(inputs, targets)])
    torch.testing.assert_close(stored(keeper), looped_importance(model, inputs, targets, importance))
