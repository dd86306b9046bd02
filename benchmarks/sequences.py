"""Task sequences for the benchmarks. Finished runs are kept under runs/, so a benchmark can resume."""

import hashlib
import json
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from layerkeep.apps.research.runs.experiment import Experiment
from layerkeep.apps.research.runs.recipe import Recipe
from layerkeep.apps.research.runs.recipe_file import load_recipe
from layerkeep.system.files import atomic_write

ROOT = Path(__file__).resolve().parents[1]
KEPT = ROOT / "runs" / "benchmarks"


def reduced(name: str, overrides: dict[str, Any]) -> Recipe:
    return load_recipe(ROOT / "recipes" / "reduced" / f"{name}.toml", overrides)


def kept(recipe: Recipe, measure: Callable[[], dict[str, Any]], label: str = "") -> dict[str, Any]:
    """What `measure` found for this recipe, now or in an earlier run."""
    return kept_at(_place(recipe, f"{label}.json"), measure)


def kept_at(path: Path, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    KEPT.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            document = measure()
            with atomic_write(path) as temporary:
                temporary.write_text(json.dumps(document))
    return json.loads(path.read_text())


def after_first_task(name: str, overrides: dict[str, Any]) -> Experiment:
    """An experiment that has trained its first task. Nothing is protected then, so all arms share it."""
    experiment = Experiment(reduced(name, overrides))
    if experiment.method.state_dict():
        experiment.train(0)
        return experiment
    path = _place(experiment.recipe.model_copy(update={"protection": None}), ".safetensors")
    with FileLock(f"{path}.lock"):
        if not path.exists():
            experiment.train(0)
            weights = {key: value.contiguous() for key, value in experiment.model.state_dict().items()}
            with atomic_write(path) as temporary:
                save_file(weights, temporary)
    experiment.model.load_state_dict(load_file(path))
    return experiment


def finished(name: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """The results of a recipe, as `layerkeep run` writes them, and the `drifts`."""
    return kept(reduced(name, overrides), lambda: finish(after_first_task(name, overrides)))


def finish(experiment: Experiment) -> dict[str, Any]:
    """`drifts` pairs each later task's forecast with the KL measured on the old tasks' held-out data."""
    predictions: dict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)
    predict = experiment.method.scores

    def recording(task: int, learned: int, inputs: torch.Tensor) -> torch.Tensor:
        scores = predict(task, learned, inputs)
        predictions[task, learned].append(scores.log_softmax(1))
        return scores

    def drift(task: int, learned: int) -> float:
        before, after = (torch.cat(predictions[task, each]) for each in (learned - 1, learned))
        return (before.exp() * (before - after)).sum(1).mean().item()

    experiment.method.scores = recording
    experiment.evaluate(experiment.method.learned_after(0))
    drifts = []
    while not experiment.finished:
        task = experiment.history.learned
        experiment.consolidate(task - 1)
        experiment.train(task)
        experiment.evaluate(task + 1)
        if experiment.keeper:
            measured = statistics.mean(drift(old, task + 1) for old in range(task))
            drifts.append((experiment.keeper.forecast().total, measured))
    experiment.close()
    return experiment.results().document() | {"drifts": drifts}


def _place(recipe: Recipe, suffix: str) -> Path:
    KEPT.mkdir(parents=True, exist_ok=True)
    settings = recipe.model_dump(mode="json", exclude_defaults=True)
    return KEPT / (hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16] + suffix)
