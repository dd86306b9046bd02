import pytest
from keeper_cases import consolidated, task
from torch import nn

import layerkeep as lk


def stack(blocks):
    return nn.Sequential(*(nn.Linear(6, 6) for _ in range(blocks))).double()


@pytest.mark.parametrize(
    ("blocks", "settings", "strength"),
    [(2, {}, 3), (6, {}, 3), (15, {}, 7.5), (15, {"strength": 3}, 3), (70, {"importance": "fisher"}, 30)],
)
def test_the_default_is_half_the_kronecker_blocks_and_at_least_3(blocks, settings, strength):
    assert consolidated(stack(blocks), **settings).strength == strength


def test_the_first_task_settles_the_default_also_after_loading():
    model = stack(10)
    keeper = lk.Keeper(model, strength=1)
    keeper.load_state_dict(lk.Keeper(model).state_dict())
    assert keeper.strength == 3
    keeper.consolidate(task(0))
    model.extend(stack(4))
    keeper.consolidate(task(1))
    assert keeper.strength == 5


def test_ending_a_budget_returns_to_the_default():
    keeper = consolidated(stack(10), budget=0.1)
    keeper.budget = None
    assert keeper.strength == 5
