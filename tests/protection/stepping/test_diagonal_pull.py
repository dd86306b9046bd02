import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from layerkeep.protection.placement import Placement
from layerkeep.protection.stepping.pulls.diagonal import DiagonalPull
from layerkeep.protection.stepping.pulls.step_sizes import StepSize
from layerkeep.protection.terms import DiagonalTerm


def pull_diagonal_(weights, term, strength, size, pull=None):
    (pull or DiagonalPull()).pull_([(weights, term, strength, size)])


def by_formula(weights, term, strength, size):
    inertia = 1.0 if size.second_moment is None else size.second_moment.sqrt() + size.epsilon
    stiffness = strength * size.rate * term.values
    return (inertia * weights + stiffness * term.centre) / (inertia + stiffness)


@pytest.mark.parametrize("shape", [(), (5,), (11, 5), (6, 4, 3, 3), (70, 5000)])
@pytest.mark.parametrize("has_moment", [False, True])
def test_equals_the_formula(shape, has_moment):
    weights, anchor, values, moment = (torch.rand(shape) for _ in range(4))
    moment[moment < 0.2] = 0
    if len(shape) > 2:
        values[..., 0], values[..., 2:], values[:, :, 0] = 0, 0, 0
    term, size = (
        DiagonalTerm(("weight",), anchor, values),
        StepSize(0.1, 0.9, moment if has_moment else None, 1e-3),
    )
    expected = by_formula(weights, term, 7.0, size)
    pull_diagonal_(weights, term, 7.0, size)
    torch.testing.assert_close(weights, expected)


@given(
    st.lists(st.tuples(st.sampled_from([0.1, 0.3]), st.sampled_from([2.0, 7.0]), st.booleans()), min_size=4)
)
def test_equals_the_formula_as_rate_strength_and_optimizer_change(steps):
    weights, anchor, values, moment = (torch.rand(5, 3) for _ in range(4))
    term = DiagonalTerm(("weight",), anchor, values)
    pull = DiagonalPull()
    for rate, strength, has_moment in steps:
        size = StepSize(rate, 0.9, moment if has_moment else None, 1e-3)
        for _ in range(3):
            expected = by_formula(weights.add_(1), term, strength, size)
            pull_diagonal_(weights, term, strength, size, pull)
            torch.testing.assert_close(weights, expected)


@pytest.mark.parametrize("strength", [1e-40, 1e-20, 1e20, 1e300])
def test_stays_finite_with_no_importance_no_moment_and_no_epsilon(strength):
    weights, term = torch.ones(2), DiagonalTerm(("weight",), torch.zeros(2), torch.tensor([0.0, 1.0]))
    pull_diagonal_(weights, term, strength, StepSize(0.1, 0.9, torch.zeros(2), 0.0))
    assert weights[0] == 1
    assert 0 <= weights[1] <= 1


def test_follows_a_term_that_moves_and_lets_a_dropped_one_go():
    term, size = DiagonalTerm(("weight",), torch.zeros(3), torch.ones(3)), StepSize(1.0, 0.0)
    for weights in (torch.ones(3), torch.ones(3, dtype=torch.float64)):
        term.follow(weights, Placement())
        pull_diagonal_(weights, term, 1.0, size)
        assert weights.tolist() == [0.5] * 3
    values = weakref.ref(term.values)
    del term
    gc.collect()
    assert values() is None
