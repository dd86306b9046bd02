"""The decisions of `widen` and `drop`, on made-up records."""

import math
import random

import pytest
from tiny_sweeps import plan_of, record_of

import layerkeep as lk
from layerkeep.apps.research.sweeps.jobs import Record
from layerkeep.apps.research.sweeps.search import search
from layerkeep.apps.research.sweeps.summary import Summary
from layerkeep.apps.research.sweeps.widening import values_beyond

STRENGTHS = "[sweep.grid]\nprotection.strength = [1, 10, 100]"
DIVERGED = Record(status="diverged")


@pytest.fixture
def plan(tmp_path):
    def made(keys, grid=STRENGTHS):
        return plan_of(tmp_path, f"[sweep]\nseeds = [0, 1, 2]\n{keys}\n{grid}")

    return made


def played(start, score, records=None, pick=lambda names: names[0]):
    """One run at a time. `score(recipe)` is a validation accuracy or a record. Test data disagrees."""
    records = dict(records or {})
    while True:
        found = search(start, records.get)
        if not (left := [name for name in found.wanted if name not in records]):
            return Summary(found.plan, {name: records[name] for name in found.wanted})
        name = pick(left)
        value = score(found.plan.recipes[name])
        records[name] = value if isinstance(value, Record) else record_of(value, 1 - value)


def peak_at(best):
    return lambda recipe: 0.9 - 0.05 * abs(math.log10(recipe.protection.strength / best))


def by_strength(table):
    return lambda recipe: table[recipe.protection.strength][recipe.seed]


def seeds_by(summary, key="protection.strength"):
    return {setting.values[key]: len(setting.kept_runs) for setting in summary.plan.settings}


def chosen(summary):
    return summary.cases[0].arms[0].chosen.values["protection.strength"]


@pytest.mark.parametrize(
    ("inner", "outer", "expected"),
    [
        (10, 100, [1000]),
        (30, 100, [330]),
        (32, 64, [128]),
        (30, 10, [3]),
        (10, 1, [0.1]),
        (100, 2, [0.04, 1]),
        (0.5, 0.25, [0.125]),
        (0.03, 0.01, [0.0033]),
        (1.0, 1.01, [1.02]),
        (0, 5, [10]),
        (1, -1, []),
        (1.0, 1e300, []),
    ],
)
def test_the_next_value(inner, outer, expected):
    assert repr(values_beyond(outer, inner)) == repr(expected)


@pytest.mark.parametrize(("best", "added"), [(10, []), (1000, [1000, 10_000]), (0.1, [0.1, 0.01])])
def test_a_grid_widens_until_the_best_is_inside(plan, best, added):
    summary = played(plan("widen = 5"), peak_at(best))
    assert seeds_by(summary) == dict.fromkeys([1, 10, 100, *added], 3)
    assert chosen(summary) == best and summary.warnings == [] and "dropped" not in summary.counts


def test_widening_ends_at_its_count_with_the_warning(plan):
    summary = played(plan("widen = 2"), peak_at(1e9))
    assert chosen(summary) == 10_000 and "Add higher values" in summary.warnings[0]


@pytest.mark.parametrize(
    ("key", "values", "sign", "added"), [("momentum", [0.3, 0.5], 1, [0.83]), ("steps", [3, 30], -1, [1])]
)
def test_widening_ends_at_what_the_recipe_refuses(plan, key, values, sign, added):
    start = plan("widen = 5", f"[sweep.grid]\ntraining.{key} = {values}")
    summary = played(start, lambda recipe: 0.5 + sign * getattr(recipe.training, key) / 100)
    assert list(seeds_by(summary, f"training.{key}")) == values + added
    assert "on the edge" in summary.warnings[0]


def test_a_plateau_widens_once(plan):
    summary = played(plan("widen = 9"), lambda _: 0.5)
    assert list(seeds_by(summary)) == [1, 10, 100, 0.1] and summary.warnings == []


def test_an_added_setting_is_the_one_that_a_user_would_add(plan):
    grid = "[sweep.grid]\ntraining.lr = [0.1, 0.2, 0.4]\nprotection.strength = [1, 10, 100]"
    summary = played(plan("widen = 1", grid), lambda each: peak_at(100)(each) - abs(each.training.lr - 0.2))
    assert summary.plan.recipes == plan("", grid.replace("100]", "100, 1000]")).recipes


def test_a_key_that_differs_between_grids_gets_a_new_grid(plan):
    grids = "".join(
        f"[[sweep.arms.a]]\ntraining.lr = {lr}\nprotection.strength = {values}\n"
        for lr, values in ((0.1, [1, 2, 3]), (0.2, [5, 10, 20]))
    )
    summary = played(plan("widen = 3", grids), lambda each: peak_at(10)(each) - abs(each.training.lr - 0.2))
    added = [list(setting.values.values()) for setting in summary.plan.settings if setting.added]
    assert added == [[0.4, 5], [0.4, 10], [0.4, 20]] and summary.warnings == []


def test_if_all_diverge_the_steps_get_smaller(plan):
    start = plan("widen = 4\ndrop = 0", "[sweep.grid]\ntraining.lr = [10, 100]")
    summary = played(start, lambda each: DIVERGED if each.training.lr > 0.5 else 0.5 + each.training.lr)
    assert seeds_by(summary, "training.lr") == {10: 1, 100: 1, 1: 1, 0.1: 3, 0.01: 1}


def test_drop_0_searches_on_the_first_seed(plan):
    summary = played(plan("widen = 5\ndrop = 0"), peak_at(1000))
    assert seeds_by(summary) == {1: 1, 10: 1, 100: 1, 1000: 3, 10_000: 1}
    assert summary.counts == {"finished": 7, "diverged": 0, "failed": 0, "pending": 0, "dropped": 8}
    assert summary.warnings == []
    assert summary.cases[0].arms[0].points[0].statuses == ["finished", "dropped", "dropped"]


def test_a_setting_is_dropped_once_its_mean_trails_by_more_than_the_margin(plan):
    table = {1: [0.78, 0.77], 10: [0.8, 0.8, 0.8], 100: [0.779]}
    assert seeds_by(played(plan("drop = 2"), by_strength(table))) == {1: 2, 10: 3, 100: 1}


def test_less_forgetting_is_better(plan):
    start = plan("drop = 0\nmetric = 'forgetting'")
    summary = played(start, lambda recipe: record_of(0.5, 0.5, 0.1 / recipe.protection.strength))
    assert seeds_by(summary) == {1: 1, 10: 1, 100: 3}


def test_a_best_that_moves_to_an_edge_later_widens_then(plan):
    table = {1: [0.5], 10: [0.8, 0.7], 100: [0.79, 0.8, 0.8], 1000: [0.5]}
    summary = played(plan("widen = 2\ndrop = 2"), by_strength(table))
    assert seeds_by(summary) == {1: 1, 10: 2, 100: 3, 1000: 1} and summary.warnings == []


def test_the_runner_up_returns_if_the_best_diverges_later(plan):
    table = {1: [0.5], 10: [0.7, 0.7, 0.7], 100: [0.8, DIVERGED]}
    summary = played(plan("drop = 0"), by_strength(table))
    assert seeds_by(summary) == {1: 1, 10: 3, 100: 2} and chosen(summary) == 10


def test_a_failed_setting_is_neither_dropped_nor_in_the_way(plan):
    table = {1: [0.5], 10: [0.7, 0.7, 0.7], 100: [Record(status="failed")]}
    summary = played(plan("drop = 0"), by_strength(table))
    assert chosen(summary) == 10 and (summary.counts["pending"], summary.counts["dropped"]) == (2, 2)


def test_an_arm_without_validation_data_gets_every_seed(plan):
    record = record_of(0.5, 0.5)
    record.history.validation = None
    assert played(plan("widen = 1\ndrop = 0", ""), lambda _: record).counts["finished"] == 3


@pytest.mark.parametrize("luck", range(5))
def test_neither_the_order_of_runs_nor_spare_records_change_the_plan(plan, luck):
    def noisy(recipe):
        noise = random.Random(f"{luck} {recipe.seed} {recipe.protection.strength}").random()
        return DIVERGED if noise < 0.1 else peak_at(100)(recipe) - 0.1 * noise

    start = plan("widen = 2\ndrop = 3")
    spare = played(plan("widen = 4"), noisy).records
    first, second = played(start, noisy), played(start, noisy, spare, random.Random(luck).choice)
    assert first.plan == second.plan and first.document() == second.document()


@pytest.mark.parametrize("key", ["widen = -1", "widen = true", "widen = 1.5", "drop = -1", "drop = true"])
def test_a_bad_value_is_refused_with_an_example(plan, key):
    with pytest.raises(lk.LayerkeepError, match=f"as in {key.split()[0]} = "):
        plan(key)
