"""A few steps of every full-scale recipe on its real backbone, to show that it runs."""

import argparse
from pathlib import Path

from layerkeep.apps.research.runs.recipe_file import load_recipe, override
from layerkeep.apps.research.runs.runner import run_recipe

FEW = {"data.tasks": 2, "data.train_per_class": 2, "data.test_per_class": 1, "data.validation": 0}
FEW_STEPS = {"training.epochs": None, "training.steps": 2, "training.batch_size": 4}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--imagenet-r-stand-in", metavar="NAME", help="A data set to use in its place.")
    stand_in = parser.parse_args().imagenet_r_stand_in
    for path in sorted((Path(__file__).resolve().parents[1] / "recipes" / "full").glob("*.toml")):
        recipe = load_recipe(path)
        changes = FEW | (FEW_STEPS if recipe.training else {})
        if recipe.data.increment:
            changes["data.increment"] = 2
        if recipe.data.name == "imagenet-r" and stand_in:
            changes["data.name"] = stand_in
        steps = []
        results = run_recipe(override(recipe, changes), progress=steps.append)
        print(
            f"{path.stem}: losses {[step.loss for step in steps]}, {results.seconds.total:.0f} s", flush=True
        )


if __name__ == "__main__":
    main()
