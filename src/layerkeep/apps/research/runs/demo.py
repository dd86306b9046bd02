"""The main job in miniature, on the digits that ship with layerkeep."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import layerkeep as lk
from layerkeep.apps.research.runs.experiment import Experiment
from layerkeep.apps.research.runs.recipe import Recipe
from layerkeep.apps.research.runs.recipe_file import override, parse_recipe
from layerkeep.apps.research.runs.results import Results
from layerkeep.apps.research.runs.runner import run_recipe

RECIPE = parse_recipe(
    {
        "data": {"name": "digits", "stream": "permuted", "scenario": "domain", "tasks": 6, "validation": 0.2},
        "model": {"name": "mlp", "hidden": [128, 64, 64]},
        "training": {"lr": 0.05, "lr_decay": "cosine", "batch_size": 64, "epochs": 10},
    }
)
_STRENGTHS = (3.0, 10.0, 30.0, 100.0, 300.0)
_MEASURED = {"name": "measured", "beta": 0.5}

# For each method, the [protection] tables to choose from.
CANDIDATES: dict[str, list[dict[str, Any] | None]] = {
    "fine-tuning": [None],
    "uniform EWC": [{"importance": "fisher", "strength": strength} for strength in _STRENGTHS],
    "layer-adaptive EWC": [
        {"importance": "fisher", "strength": strength, "schedule": _MEASURED} for strength in _STRENGTHS
    ],
    "Keeper(model)": [{}],
}


@dataclass(frozen=True)
class BestRun:
    """The run of a method that did best on the validation data, out of `runs`."""

    recipe: Recipe
    results: Results
    runs: int

    @property
    def strength(self) -> str:
        if (protection := self.recipe.protection) is None:
            return "-"
        return "default" if protection.strength is None else f"{protection.strength:g} (best of {self.runs})"


def profile_after_first_task(device: str) -> lk.Profile:
    experiment = Experiment(RECIPE, device=device)
    experiment.train(0)
    return lk.profile(experiment.model, experiment.batches(experiment.stream.tasks[0].train))


def try_method(method: str, device: str, progress: Callable[[int, int, str], None]) -> BestRun:
    """Run each of the method's candidates, telling `progress` how many are done, of how many, and a note."""
    recipes = [override(RECIPE, {"protection": table}) for table in CANDIDATES[method]]
    note = f"{len(recipes)} strengths" if len(recipes) > 1 else "one run"
    runs: list[BestRun] = []
    for recipe in recipes:
        progress(len(runs), len(recipes), note)
        runs.append(BestRun(recipe, run_recipe(recipe, device=device), len(recipes)))
    progress(len(runs), len(recipes), note)
    return max(runs, key=_validation_accuracy)


def _validation_accuracy(run: BestRun) -> float:
    assert run.results.validation is not None
    return run.results.validation.average_accuracy
