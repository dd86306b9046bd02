"""A run's losses and accuracies as TensorBoard scalars."""

from pathlib import Path

from layerkeep.apps.research.runs.experiment import Experiment, TrainingStatus
from layerkeep.apps.research.runs.results import History
from layerkeep.system.extras import library

TASKS_LOGGED = ".tasks-logged"


def require_tensorboard() -> None:
    library("tensorboard", "tensorboard")


class Board:
    """A loss is logged by the step of its task, and an accuracy by the number of tasks learned."""

    def __init__(self, folder: Path) -> None:
        self._writer = library("torch.utils.tensorboard", "tensorboard").SummaryWriter(str(folder))
        self._count = folder / TASKS_LOGGED

    def follow(self, experiment: Experiment) -> None:
        """Catch up with its history, and log its losses from now on."""
        self.add_tasks(experiment.history)
        shown = experiment.progress

        def log(now: TrainingStatus) -> None:
            if now.loss is not None:
                self._writer.add_scalar(f"loss/task {now.task}", now.loss, now.step)
            shown(now)

        experiment.progress = log

    def add_tasks(self, history: History) -> None:
        """Those that this folder lacks."""
        logged = int(self._count.read_text() or 0) if self._count.exists() else 0
        for split, accuracies in (("test", history.test), ("validation", history.validation)):
            for learned in range(logged + 1, history.learned + 1):
                if accuracies is None or accuracies.rows[learned - 1][0] is None:
                    continue
                scores = accuracies.model_copy(update={"rows": accuracies.rows[:learned]}).scores()
                by_task = {f"task {task}": value for task, value in enumerate(scores.accuracy_matrix[-1], 1)}
                for name, value in (scores.metrics() | by_task).items():
                    if value is not None:
                        self._writer.add_scalar(f"{split}/{name}", value, learned)
        self._writer.flush()
        self._count.write_text(str(history.learned))

    def close(self) -> None:
        self._writer.close()
