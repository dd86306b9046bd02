"""Running a recipe in a folder, stopping it, and reading what it left."""

import json

import pytest
from safetensors.torch import load_file

from layerkeep.apps.research.runs.runner import run_recipe


def run(recipe, folder, **options):
    return run_recipe(recipe, out=folder, device="cpu", **options)


def interrupt(recipe, folder, task=2):
    def stop(progress):
        if progress.task == task:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(recipe, folder, progress=stop)


def outcome(folder):
    results = json.loads((folder / "results.json").read_text())
    del results["seconds"]
    files = [*folder.glob("model-*"), *folder.glob("method-*")]
    return results, {name: tensor.tolist() for file in files for name, tensor in load_file(file).items()}
