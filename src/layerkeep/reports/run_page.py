"""The report of a run, and its figures of accuracy matrices."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from layerkeep.apps.research.runs.recipe import Recipe
from layerkeep.apps.research.runs.results import Scores
from layerkeep.apps.research.runs.run_folder import RunFolder
from layerkeep.apps.research.sweeps.plan import value_text
from layerkeep.apps.research.sweeps.sweep_file import flattened
from layerkeep.reports.drawing import legend, literal, panels, style, write_cells
from layerkeep.reports.page import Chapter, Column, Page, Picture, Table
from layerkeep.reports.profile_page import profiles_over_tasks

_MOST_TASKS_WITH_NUMBERS = 12
_COLUMNS = 3


def run_page(folder: Path) -> Page:
    recipe, history = RunFolder(folder).stored()
    results, tasks = history.results(), len(history.test.sizes)
    matrix = mean_matrix([results.test])
    splits = [Column("test (%)", "percent")] + [Column("validation (%)", "percent")] * bool(
        results.validation
    )
    metrics: list[list[Any]] = [[name, *values] for name, values in results.by_metric().items()]
    parts: list[Table | Picture] = [
        Table("Metrics", [Column("metric"), *splits], metrics),
        Picture("Accuracy matrix", partial(plot_matrices, {"": matrix}), "On test data."),
    ]
    if results.test.forgetting is not None:
        parts.append(Picture("New accuracy against forgetting", partial(plot_new_and_final, matrix)))
    notes = [
        f"The run took {results.seconds.total:.0f} s.",
        "One run cannot show that a method is better. For that, and for curves over settings, use a sweep.",
    ]
    if results.profiles:
        parts += profiles_over_tasks(results.profiles)
    else:
        notes.append("For a layer profile, add a [profile] table to the recipe.")
    parts += [_matrix_table(results.test), recipe_table([recipe])]
    unfinished = f"The run has learned {history.learned} of {tasks} tasks. Repeat its command to go on."
    warnings = [unfinished] * (history.learned < tasks)
    return Page("run", folder.resolve().name, [_verdict(results.test)], warnings, [Chapter("", parts)], notes)


def recipe_table(recipes: Sequence[Recipe]) -> Table:
    """The keys on which all of them agree."""
    first, *others = (flattened(recipe.model_dump(exclude_none=True), whole=()) for recipe in recipes)
    shared = [key for key in first if all(other.get(key) == first[key] for other in others)]
    rows = [[key, value_text(first[key])] for key in shared]
    note = "What all runs share." if others else ""
    return Table("Recipe", [Column("key"), Column("value")], rows, note, folded=True)


def _verdict(scores: Scores) -> str:
    verdict = (
        f"After task {len(scores.accuracy_matrix)}, the average test accuracy is "
        f"{100 * scores.average_accuracy:.1f}%."
    )
    if scores.forgetting is None or scores.learning_accuracy is None:
        return verdict
    return (
        f"{verdict} Tasks reached {100 * scores.learning_accuracy:.1f}% when they were new, and forgetting "
        f"is {100 * scores.forgetting:.1f} points."
    )


def _matrix_table(scores: Scores) -> Table:
    matrix = scores.accuracy_matrix
    tasks = [Column(f"task {task} (%)", "percent") for task in range(1, len(matrix[0]) + 1)]
    rows: list[list[Any]] = [[learned, *row] for learned, row in enumerate(matrix, 1)]
    return Table("Accuracies", [Column("after task", "count"), *tasks], rows, folded=True)


def mean_matrix(by_seed: Sequence[Scores]) -> NDArray[np.float64]:
    """In percent, with NaN where nothing was measured."""
    matrices = np.array([scores.accuracy_matrix for scores in by_seed], dtype=np.float64)
    return np.asarray(100 * matrices.mean(0))


def plot_matrices(matrices: Mapping[str, NDArray[np.float64]]) -> Figure:
    """Side by side, on one colour scale."""
    columns = min(_COLUMNS, len(matrices))
    rows, side = -(-len(matrices) // columns), 3.3 if columns > 1 else 4.5
    figure = Figure(figsize=(side * columns + 1, side * rows), layout="constrained")
    lowest = min(np.nanmin(matrix) for matrix in matrices.values())
    highest = max(lowest + 1, *(np.nanmax(matrix) for matrix in matrices.values()))
    for place, (name, matrix) in enumerate(matrices.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        learned, tasks = matrix.shape
        image = axes.imshow(matrix, vmin=lowest, vmax=highest, extent=(0.5, tasks + 0.5, learned + 0.5, 0.5))
        axes.set(title=literal(name), xlabel="accuracy on task", ylabel="after task")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(10, integer=True, min_n_ticks=1))
        if tasks <= _MOST_TASKS_WITH_NUMBERS:
            write_cells(axes, matrix, ".0f", bright=lowest + 0.6 * (highest - lowest), first=1)
    figure.colorbar(image, ax=figure.axes, label="%", shrink=0.8 / rows)
    return figure


def plot_new_and_final(matrix: NDArray[np.float64]) -> Figure:
    """Each task's accuracy when it was new, and at the end."""
    figure, (axes,) = panels()
    tasks = np.arange(1, len(matrix) + 1)
    new, final = matrix.diagonal(), matrix[-1, : len(matrix)]
    axes.vlines(tasks, new, final, color="#bbbbbb")
    (when_new,) = axes.plot(tasks, new, linestyle="", **style(0))
    (at_the_end,) = axes.plot(tasks, final, linestyle="", **style(1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="task", ylabel="accuracy (%)")
    legend(figure, {"when new": when_new, "at the end": at_the_end})
    return figure
