import numpy as np
import pytest
from scipy import stats

from layerkeep.assessing.abilities import verdict
from layerkeep.assessing.abilities.shares import Mark, abilities_in, totals_in


def marks(name, kept, down, up, never=0, source="checks"):
    outcomes = (
        [(True, True)] * kept + [(True, False)] * down + [(False, True)] * up + [(False, False)] * never
    )
    return [Mark(name, source, *outcome) for outcome in outcomes]


def judged(given, limit=0.05):
    found = abilities_in(given), totals_in(given)
    return verdict.sentences(*found)[0], verdict.over_limit(*found, limit)


def test_the_interval_covers_the_true_change_95_times_in_100():
    chances = [0.6, 0.15, 0.05, 0.2]
    draws = np.random.default_rng(0).multinomial(40, chances, size=400)
    intervals = np.array([abilities_in(marks("a", *draw))["a"].interval for draw in draws.tolist()])
    assert 0.92 < np.mean((intervals[:, 0] <= -0.1) & (intervals[:, 1] >= -0.1)) < 0.98


@pytest.mark.parametrize(("down", "up"), [(4, 0), (5, 0), (12, 5), (13, 5), (0, 0), (2, 9)])
def test_a_clear_difference_is_one_by_the_sign_test(down, up):
    found = abilities_in(marks("a", 20, down, up, 3))["a"]
    chance = stats.binomtest(max(down, up), down + up, alternative="greater").pvalue if down + up else 1
    assert found.is_clear == (chance < 0.05)
    assert (found.before, found.after) == pytest.approx(np.array([20 + down, 20 + up]) / (23 + down + up))
    assert found.lost == max(0, down - up) / (20 + down)


def test_answers_that_flip_both_ways_fail_no_limit():
    noisy = [mark for name in "abcdefgh" for mark in marks(name, 20, 2, 2)] + marks("i", 8, 4, 0)
    assert judged(noisy, limit=0) == ("No clear loss shows, but look at the answers in: i.", [])


def test_a_loss_shows_in_one_ability_or_spread_over_all():
    others = [mark for name in "abcd" for mark in marks(name, 100, 9, 10)]
    headline, (failure,) = judged(others + marks("sums", 10, 10, 0))
    assert headline == "The tuned model has lost answers in: sums." and "sums (50%)" in failure
    assert judged(others + marks("sums", 10, 10, 0), limit=0.5)[1] == []
    headline, (failure,) = judged([mark for name in "abcdefgh" for mark in marks(name, 17, 3, 0)])
    assert "spread" in headline and "the checks (15.0%)" in failure


def test_a_gain_in_one_ability_hides_no_loss_in_the_others():
    given = [mark for name in "abcdefgh" for mark in marks(name, 17, 3, 0)] + marks("sums", 0, 0, 24)
    assert totals_in(given)["checks"].lost == 0.15


def test_the_users_own_answers_are_held_to_the_limit_however_few_and_keep_their_name():
    given = marks("sums", 40, 0, 0) + marks("sums", 3, 2, 0, source="own")
    assert {name: each.source for name, each in abilities_in(given).items()} == {
        "sums": "own",
        "sums (checks)": "checks",
    }
    headline, (failure,) = judged(given)
    assert "may have lost" in headline and "your inputs (40.0%)" in failure


def test_near_inputs_fail_nothing_and_a_limit_with_nothing_to_go_by_is_not_passed():
    near = marks("near", 2, 30, 0, source="near")
    assert judged(near + marks("a", 40, 0, 0)) == ("No loss of abilities shows.", [])
    weak = near + marks("a", 3, 0, 0, never=200)
    headline, (failure,) = judged(weak)
    assert "too few" in headline and "nothing to go by" in failure
