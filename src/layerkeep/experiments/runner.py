"""From a recipe to its results."""

import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from layerkeep.experiments.experiment import Experiment, Progress
from layerkeep.experiments.recipe import Recipe
from layerkeep.experiments.results import Results
from layerkeep.experiments.run_folder import RunFolder

_log = logging.getLogger(__name__)


def run_recipe(
    recipe: Recipe,
    *,
    out: str | os.PathLike[str] | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    device: str = "auto",
    progress: Callable[[Progress], None] = lambda _: None,
) -> Results:
    """Learn the recipe's tasks. With `out`, each is saved there, and a run found there is resumed."""
    # Built first, so that a mistake in the recipe or the data leaves no folder behind.
    experiment = Experiment(recipe, data_dir=data_dir, device=device, progress=progress)
    with contextlib.closing(experiment):
        if out is None:
            while not experiment.finished:
                experiment.advance()
        else:
            _run_in_folder(experiment, RunFolder(Path(out)))
    return experiment.results()


def _run_in_folder(experiment: Experiment, folder: RunFolder) -> None:
    with folder.locked():
        folder.start_or_resume(experiment)
        if experiment.finished:
            _log.info("%s holds the finished run.", folder.path)
        elif experiment.history.learned:
            _log.info("Resuming %s after task %d.", folder.path, experiment.history.learned)
        while not experiment.finished:
            experiment.advance()
            folder.save_task(experiment)
        folder.save_results(experiment)
