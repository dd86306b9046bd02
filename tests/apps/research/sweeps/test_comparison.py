import numpy as np
import pytest
from scipy import stats
from tiny_sweeps import plan_of, record_of, summary_of

from layerkeep.apps.research.sweeps.jobs import Record
from layerkeep.apps.research.sweeps.points import holm, paired_difference

TWO_ARMS = """
[sweep]
seeds = [0, 1, 2]
[sweep.arms.base]
[sweep.arms.tuned]
protection.strength = [1, 10, 100]
"""


def strength(recipe):
    return recipe.protection.strength if recipe.protection else None


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_a_paired_difference_is_scipys(seeds):
    ours, theirs = np.random.default_rng(seeds).random((2, seeds))
    found, expected = paired_difference(ours.tolist(), theirs.tolist()), stats.ttest_rel(ours, theirs)
    assert found.p == pytest.approx(expected.pvalue)
    assert found.interval == pytest.approx(tuple(expected.confidence_interval()))


def test_the_papers_five_gains_give_its_p():
    found = paired_difference([0.52, 0.56, 0.51, 0.44, 0.22], [0] * 5)
    assert (round(found.mean, 3), round(found.p, 4)) == (0.45, 0.0018)


@pytest.mark.parametrize(("ours", "theirs"), [([0.9], [0.1]), ([0.3, 0.7], [0.2, 0.6]), ([1, 2], [1, 2])])
def test_there_is_no_test_without_noise_to_measure(ours, theirs):
    found = paired_difference(ours, theirs)
    assert found.p is None and found.interval is None


def test_holm_by_hand():
    assert holm([0.04, None, 0.01, 0.03, 0.9]) == pytest.approx([0.09, None, 0.04, 0.09, 0.9])


def test_the_setting_is_chosen_on_validation_data_and_reported_on_test_data(tmp_path):
    figures = {None: (0.5, 0.5), 1: (0.6, 0.9), 10: (0.7, 0.6), 100: (0.6, 0.8)}

    def noisy(recipe):
        validation, test = figures[strength(recipe)]
        return validation, test + recipe.seed * (0.1 + 0.001 * bool(recipe.protection))

    summary = summary_of(plan_of(tmp_path, TWO_ARMS), noisy)
    base, tuned = summary.document()["cases"][0]["arms"]
    assert tuned["chosen"]["values"] == {"protection.strength": 10}
    accuracy = tuned["chosen"]["test"]["average_accuracy"]
    assert (accuracy["mean"], accuracy["std"]) == pytest.approx((0.701, 0.101))
    # The seeds differ by as much as the arms do. Only pairing shows the lead.
    assert tuned["difference"]["values"] == pytest.approx([0.1, 0.101, 0.102])
    assert (base["finding"], tuned["finding"]) == ("baseline", "better")
    assert "“tuned” is better than “base” (60.0%)" in summary.verdict[0] and summary.warnings == []


def test_noise_is_no_clear_difference(tmp_path):
    def noise(recipe):
        return 0.5, 0.5 + [0.2, -0.1, 0.05][recipe.seed] * bool(recipe.protection)

    (verdict,) = summary_of(plan_of(tmp_path, TWO_ARMS), noise).verdict
    assert "no clear difference" in verdict and "+5.0 points" in verdict


def test_one_seed_never_shows_a_difference(tmp_path):
    plan = plan_of(tmp_path, TWO_ARMS, {"sweep.seeds": [0]})
    (verdict,) = summary_of(plan, lambda recipe: (0.5, 0.9 if recipe.protection else 0.1)).verdict
    assert "untested" in verdict and "one seed" in verdict


def test_among_many_equal_arms_few_sweeps_find_a_difference(tmp_path):
    arms = "".join(f"[sweep.arms.a{steps}]\ntraining.steps = {steps}\n" for steps in range(1, 10))
    plan, generator = plan_of(tmp_path, "[sweep]\nseeds = [0, 1, 2]\n" + arms), np.random.default_rng(0)
    sweeps = [summary_of(plan, lambda _: (0.5, generator.normal(0.5, 0.05))).cases[0] for _ in range(100)]
    assert sum(any(arm.finding in ("better", "worse") for arm in case.arms) for case in sweeps) <= 8
    assert sum(any(arm.difference.p < 0.05 for arm in case.arms[1:]) for case in sweeps) > 15


def test_less_forgetting_is_better(tmp_path):
    plan = plan_of(tmp_path, TWO_ARMS, {"sweep.metric": "forgetting"})
    lost = {None: 0.3, 1: 0.2, 10: 0.1, 100: 0.15}
    summary = summary_of(plan, lambda recipe: (0.5, 0.5, lost[strength(recipe)] * (1 + recipe.seed / 50)))
    tuned = summary.cases[0].arms[1]
    assert (strength(tuned.chosen.recipe), tuned.finding) == (10, "better")


@pytest.mark.parametrize(
    ("values", "best", "advice"),
    [([10, 100, 1], 1, "lower"), ([1, 100, 10], 100, "higher"), ([1, 100, 10], 10, None), ([0, 1], 0, None)],
)
def test_a_choice_on_the_edge_is_warned_of(tmp_path, values, best, advice):
    plan = plan_of(tmp_path, f"[sweep.grid]\nprotection.strength = {values}")
    warnings = summary_of(plan, lambda recipe: (0.9 if strength(recipe) == best else 0.5, 0.5)).warnings
    assert [warning.split(". ")[-1] for warning in warnings] == [f"Add {advice} values."] * bool(advice)


def test_each_grid_of_an_arm_has_its_own_edges(tmp_path):
    grids = "".join(
        f"[[sweep.arms.a]]\ntraining.lr = {lr}\nprotection.strength = {values}\n"
        for lr, values in ((0.1, [1, 2]), (0.2, [3, 4]), (0.3, [5, 6]))
    )
    summary = summary_of(
        plan_of(tmp_path, grids), lambda recipe: (0.9 if strength(recipe) == 4 else 0.5, 0.5)
    )
    assert [(edge.key, edge.side) for edge in summary.cases[0].arms[0].edges] == [
        ("protection.strength", "highest")
    ]


def test_a_grid_that_another_continues_has_no_edge_there(tmp_path):
    grids = "".join(f"[[sweep.arms.a]]\nprotection.strength = {values}\n" for values in ([1, 2], [3, 4]))
    summary = summary_of(plan_of(tmp_path, grids), lambda each: (0.9 if strength(each) == 2 else 0.5, 0.5))
    assert summary.warnings == []


@pytest.mark.parametrize("status", ["diverged", "failed", None])
def test_a_setting_with_an_unfinished_seed_is_not_chosen(tmp_path, status):
    def figures(recipe):
        if (strength(recipe), recipe.seed) == (1, 2):
            return status and Record(status=status, message="Why.")
        return {None: 0.5, 1: 0.99, 10: 0.7, 100: 0.6}[strength(recipe)], 0.5

    summary = summary_of(plan_of(tmp_path, TWO_ARMS), figures)
    assert strength(summary.cases[0].arms[1].chosen.recipe) == 10
    assert summary.counts[status or "pending"] == 1
    assert summary.warnings[0].startswith(f"1 run {status or 'yet'}")


def test_without_a_baseline_there_is_no_verdict(tmp_path):
    summary = summary_of(plan_of(tmp_path, TWO_ARMS), lambda recipe: recipe.protection and (0.5, 0.5))
    assert summary.verdict[0].startswith("No verdict")


def test_runs_on_different_copies_of_the_data_are_warned_of(tmp_path):
    def record(recipe):
        return record_of(0.5, 0.5).model_copy(update={"data_checksum": str(recipe.seed)})

    (warning,) = summary_of(plan_of(tmp_path, "[sweep]\nseeds = [0, 1]"), record).warnings
    assert "different copies of the data" in warning


def test_the_swing_is_the_largest_gap_at_equal_strength(tmp_path):
    grid = "[sweep.grid]\nprotection.strength = [1, 2]\n"
    plan = plan_of(tmp_path, grid + 'protection.schedule = { name = "geometric", alpha = [0.25, 1, 8] }')
    lost = {(0.25, 1): 0.1, (8, 1): 0.3, (0.25, 2): 0.0, (8, 2): 0.15, (1, 1): 0.4, (1, 2): 0.4}
    summary = summary_of(plan, lambda each: (0.5, 0.5, lost[each.protection.schedule.alpha, strength(each)]))
    swing = summary.cases[0].swing
    assert (swing.alphas, swing.gap.mean) == ((0.25, 8), pytest.approx(0.2))
