"""Task sequences for the benchmarks. Finished runs are kept under runs/, so a benchmark can resume."""

import hashlib
import json
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors.torch import load_file, save_file

from layerkeep.experiments.experiment import Experiment
from layerkeep.experiments.recipe import Recipe
from layerkeep.experiments.recipe_file import load_recipe
from layerkeep.files import atomic_write

ROOT = Path(__file__).resolve().parents[1]
KEPT = ROOT / "runs" / "benchmarks"


def after_first_task(name: str, overrides: dict[str, Any]) -> Experiment:
    """An experiment that has trained its first task. Nothing is protected then, so all arms share it."""
    experiment = Experiment(load_recipe(ROOT / "recipes" / "reduced" / f"{name}.toml", overrides))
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
    """The results of a recipe, as `layerkeep run` writes them."""
    recipe = load_recipe(ROOT / "recipes" / "reduced" / f"{name}.toml", overrides)
    path = _place(recipe, ".json")
    with FileLock(f"{path}.lock"):
        if not path.exists():
            experiment = after_first_task(name, overrides)
            experiment.consolidate(0)
            experiment.evaluate(experiment.method.learned_after(0))
            while not experiment.finished:
                experiment.advance()
            experiment.close()
            with atomic_write(path) as temporary:
                temporary.write_text(json.dumps(experiment.results().document()))
    return json.loads(path.read_text())


def _place(recipe: Recipe, suffix: str) -> Path:
    KEPT.mkdir(parents=True, exist_ok=True)
    settings = recipe.model_dump(mode="json", exclude_defaults=True)
    return KEPT / (hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16] + suffix)
