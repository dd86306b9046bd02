"""From a recipe to its results, in one process or in all those that torchrun started."""

import contextlib
import gc
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from layerkeep.apps.research.runs.board import Board, require_tensorboard
from layerkeep.apps.research.runs.experiment import Experiment, TrainingStatus
from layerkeep.apps.research.runs.recipe import Recipe
from layerkeep.apps.research.runs.results import Results
from layerkeep.apps.research.runs.run_folder import RunFolder
from layerkeep.system.devices import choose_device
from layerkeep.system.distributed import Ranks
from layerkeep.system.errors import LayerkeepError

_log = logging.getLogger(__name__)


def run_recipe(
    recipe: Recipe,
    *,
    out: str | os.PathLike[str] | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    device: str = "auto",
    workers: int | None = None,
    progress: Callable[[TrainingStatus], None] = lambda _: None,
    tensorboard: bool = False,
) -> Results:
    """Learn the recipe's tasks. With `out`, each is saved there, and a run found there is resumed."""
    if tensorboard:
        require_tensorboard()
    # Built first, so that a mistake in the recipe or the data leaves no folder behind.
    with Ranks.current().together():
        experiment = Experiment(recipe, data_dir=data_dir, device=device, workers=workers, progress=progress)
    with contextlib.closing(experiment):
        if out is None:
            while not experiment.finished:
                experiment.advance()
        else:
            _run_in_folder(experiment, RunFolder(Path(out)), tensorboard)
    return experiment.results()


def _run_in_folder(experiment: Experiment, folder: RunFolder, tensorboard: bool) -> None:
    """The first rank writes. The others only read the folder, and only to resume."""
    ranks = experiment.engine.ranks
    writes = ranks.rank == 0
    board = None
    with contextlib.ExitStack() as stack:
        with ranks.together():
            if writes:
                stack.enter_context(folder.locked())
                folder.start_or_resume(experiment)
                if experiment.finished:
                    _log.info("%s holds the finished run.", folder.path)
                elif experiment.history.learned:
                    _log.info("Resuming %s after task %d.", folder.path, experiment.history.learned)
                if tensorboard:
                    board = stack.enter_context(contextlib.closing(Board(folder.path / "tensorboard")))
                    board.follow(experiment)
        is_resumed = ranks.gather(experiment.history.learned)[0] > 0
        with ranks.together():
            if is_resumed and not writes:
                folder.restore(experiment)
        while not experiment.finished:
            experiment.advance()
            with ranks.together():
                if writes:
                    folder.save_task(experiment)
                if board:
                    board.add_tasks(experiment.history)
        if writes:
            folder.save_results(experiment)


@contextlib.contextmanager
def launched_group(device: str) -> Iterator[str]:
    """Yield the name of this process's device. Outside torchrun, nothing else happens."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ or dist.is_initialized():
        yield device
        return
    on_gpus = choose_device(device).type == "cuda"
    if on_gpus and device not in ("auto", "cuda"):
        raise LayerkeepError(
            f"Several processes cannot share {device}. Give --device cuda, for one GPU each."
        )
    own = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(own)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    try:
        yield str(own)
    finally:
        dist.destroy_process_group()
        gc.collect()  # a group that a cycle keeps until Python exits may abort the process there
