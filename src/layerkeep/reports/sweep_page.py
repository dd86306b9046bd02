"""The report of a sweep, and its tables."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from layerkeep.apps.research.sweeps.comparison import Arm, Case
from layerkeep.apps.research.sweeps.plan import short_name, value_text, varying_keys
from layerkeep.apps.research.sweeps.points import Point
from layerkeep.apps.research.sweeps.summary import Summary
from layerkeep.reports.page import Chapter, Column, Page, Picture, Table
from layerkeep.reports.profile_page import profiles_over_tasks
from layerkeep.reports.run_page import mean_matrix, plot_matrices, recipe_table
from layerkeep.reports.sweep_plots import curve_keys, has_trade_off, plot_curves, plot_swings, plot_trade_off

_MOST_MATRICES = 12
_BRIEF = ("case", "arm", "chosen setting", "difference", "finding", "dropped")


def sweep_page(summary: Summary) -> Page:
    plan = summary.plan
    overview: list[Table | Picture] = [comparison_table(summary)]
    if (table := fragility_table(summary)).rows:
        overview.append(table)
    swings = {
        each.name: (each.fragility, each.swing) for each in summary.cases if each.fragility and each.swing
    }
    if len(swings) > 1:
        overview.append(Picture("Swing against kappa", partial(plot_swings, swings)))
    cases = [Chapter(case.name, list(_case_parts(case, plan.metric))) for case in summary.cases]
    details = [settings_table(summary), runs_table(summary), recipe_table(list(plan.recipes.values()))]
    minutes = sum(record.cpu_seconds for record in summary.records.values()) / 60
    notes = [f"Runs: {summary.tally}, in {minutes:.1f} CPU minutes beside their shared first tasks."]
    if not any(recipe.profile for recipe in plan.recipes.values()):
        notes.append("For a layer profile, add a [profile] table to the recipe.")
    chapters = [Chapter("", overview), *cases, Chapter("", list(details))]
    return Page("sweep", plan.name, summary.verdict, summary.warnings, chapters, notes, summary.document)


def _case_parts(case: Case, metric: str) -> Iterator[Table | Picture]:
    matrices = {
        arm.name: mean_matrix([results.test for results in arm.chosen.results])
        for arm in case.arms[:_MOST_MATRICES]
        if arm.chosen
    }
    if any(matrix.size > 1 for matrix in matrices.values()):
        note = "Each arm's chosen setting on test data, as a mean over the seeds."
        yield Picture("Accuracy matrix", partial(plot_matrices, matrices), note)
    for key in curve_keys(case, metric):
        note = f"Test data over {key}. Bars are standard deviations over the seeds."
        yield Picture(f"Curves over {short_name(key)}", partial(plot_curves, case, key, metric), note)
    if has_trade_off(case):
        note = "Every setting on test data. Up and to the left is better."
        yield Picture("New accuracy against forgetting", partial(plot_trade_off, case), note)
    if by_seed := case.profiles_by_seed:
        yield from profiles_over_tasks(by_seed[0], "From the first seed of the first arm.")


def comparison_table(summary: Summary) -> Table:
    metrics = _metrics(summary)
    columns = [Column("case"), Column("arm"), Column("chosen setting"), *map(_metric_column, metrics)]
    columns += [Column("difference", "points"), Column("95% interval", "interval"), Column("p", "number")]
    columns += [Column("adjusted p", "number"), Column("finding"), Column("dropped")]
    rows = [[case.name, *_arm_row(arm, metrics)] for case in summary.cases for arm in case.arms]
    seeds = len(summary.plan.seeds)
    note = "Settings are chosen on validation data. The figures are on test data, " + (
        f"as mean ± standard deviation over {seeds} seeds. Differences from the baseline are paired by seed, "
        "with a t-test. A finding needs a p below 0.05 after Holm's adjustment for the number of arms."
        if seeds > 1
        else "from one seed, so no difference can be tested."
    )
    return Table("Comparison", columns, rows, note).without_empty_columns()


def brief_table(summary: Summary) -> Table:
    """As much of the comparison as fits a terminal."""
    full = comparison_table(summary)
    wanted = (*_BRIEF, _metric_column(summary.plan.metric).heading)
    rows = [
        [value if heading in wanted else None for heading, value in zip(full.headings, row, strict=True)]
        for row in full.rows
    ]
    return Table(full.title, full.columns, rows).without_empty_columns()


def fragility_table(summary: Summary) -> Table:
    columns = [Column("case"), Column("after task", "count"), Column("κ", "number")]
    columns += [Column("its std", "number"), Column("most fragile layer")]
    columns += [Column("forgetting swing", "spread"), Column("between α")]
    rows = []
    for case in summary.cases:
        found, swing = case.fragility, case.swing
        layers = [found.learned, found.kappa.mean, found.kappa.std, found.dominant] if found else [None] * 4
        gap = [swing.gap, " and ".join(map(value_text, swing.alphas))] if swing else [None] * 2
        rows += [[case.name, *layers, *gap]] * bool(found or swing)
    note = (
        "κ is the largest layer curvature over the smallest. A swing is the largest gap in forgetting "
        "between the highest and the lowest α, at equal strength."
    )
    return Table("Fragility", columns, rows, note).without_empty_columns()


def settings_table(summary: Summary) -> Table:
    metrics, keys = _metrics(summary), varying_keys(summary.plan.settings)
    columns = [Column("case"), Column("arm"), *map(Column, keys)]
    columns += [Column(f"validation {summary.metric_name} (%)", "spread"), *map(_metric_column, metrics)]
    rows = [
        [case.name, arm.name, *_values(point, keys), *_figures(point, metrics), _state(point, arm)]
        for case in summary.cases
        for arm in case.arms
        for point in arm.points
    ]
    note = "On test data, unless a column says otherwise. A setting with an unfinished run has no figures."
    if summary.plan.dropped_runs:
        note += " Nor has a dropped one: see the table of all runs."
    return Table("All settings", [*columns, Column("runs")], rows, note, folded=True).without_empty_columns()


def runs_table(summary: Summary) -> Table:
    plan, metrics, keys = summary.plan, _metrics(summary), varying_keys(summary.plan.settings)
    columns = [Column("case"), Column("arm"), *map(Column, keys), Column("seed", "count"), Column("status")]
    columns += [Column(f"validation {summary.metric_name} (%)", "percent")]
    columns += [Column(_metric_column(metric).heading, "percent") for metric in metrics]
    columns += [Column("CPU seconds", "count"), Column("run"), Column("message")]
    rows = []
    for point in (point for case in summary.cases for point in case.points):
        for seed, name, status in zip(plan.seeds, point.setting.runs, point.statuses, strict=True):
            record = None if status == "dropped" else summary.records.get(name)
            results = record.history.results() if record and record.history else None
            figures = [getattr(results and results.validation, plan.metric, None)]
            figures += [getattr(results and results.test, metric, None) for metric in metrics]
            ending = [round(record.cpu_seconds), name, record.message] if record else [None, name, None]
            place = [point.setting.case, point.setting.arm, *_values(point, keys)]
            rows.append([*place, seed, status, *figures, *ending])
    note = "The time leaves out a shared first task."
    return Table("All runs", columns, rows, note, folded=True).without_empty_columns()


def _metrics(summary: Summary) -> list[str]:
    adds_classes = any(recipe.data.scenario == "class" for recipe in summary.plan.recipes.values())
    third = "incremental_accuracy" if adds_classes else "learning_accuracy"
    return list(dict.fromkeys([summary.plan.metric, "forgetting", third]))


def _metric_column(metric: str) -> Column:
    return Column(f"{metric.replace('_', ' ')} (%)", "spread")


def _arm_row(arm: Arm, metrics: list[str]) -> list[Any]:
    chosen, difference = arm.chosen, arm.difference
    setting = chosen.label(arm.tuned_keys) + " (edge)" * bool(arm.edges) if chosen else None
    figures = [chosen.spread(metric) if chosen else None for metric in metrics]
    test = [difference.mean, difference.interval, difference.p] if difference else [None] * 3
    dropped = sum(point.setting.dropped_after is not None for point in arm.points)
    share = f"{dropped} of {len(arm.points)} settings" if dropped else None
    return [arm.name, setting, *figures, *test, arm.adjusted_p, arm.finding, share]


def _values(point: Point, keys: list[str]) -> list[str | None]:
    return [value_text(point.values[key]) if key in point.values else None for key in keys]


def _figures(point: Point, metrics: list[str]) -> list[Any]:
    return [point.spread(metrics[0], "validation"), *map(point.spread, metrics)]


def _state(point: Point, arm: Arm) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in Counter(point.statuses).items())
    return counts + "; added" * bool(point.setting.added) + "; chosen" * (point is arm.chosen)
