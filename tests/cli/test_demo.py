import json

import pytest

from layerkeep.apps.research.runs import demo
from layerkeep.apps.research.runs.recipe_file import override
from layerkeep.apps.research.runs.runner import run_recipe


@pytest.fixture(autouse=True)
def shorter(monkeypatch):
    """Half the tasks and fewer strengths, to keep the tests quick."""
    recipe = override(demo.RECIPE, {"data.tasks": 3, "training.epochs": 5})
    monkeypatch.setattr(demo, "RECIPE", recipe)
    for name in ("uniform EWC", "layer-adaptive EWC"):
        monkeypatch.setitem(demo.CANDIDATES, name, demo.CANDIDATES[name][:3:2])


def test_fine_tuning_visibly_forgets_and_each_protection_keeps_more(layerkeep, tmp_path):
    document = json.loads(layerkeep("demo", "--json", "--device", "cpu").out)
    plain = document["methods"].pop("fine-tuning")
    assert plain["forgetting"] > 0.2
    assert len(document["methods"]) == 3
    for method in document["methods"].values():
        assert method["average_accuracy"] > plain["average_accuracy"] + 0.05
    eigenvalues = document["eigenvalues"].values()
    assert document["kappa"] == pytest.approx(max(eigenvalues) / min(eigenvalues))
    assert list(tmp_path.iterdir()) == []


def test_the_profile_comes_before_the_comparison(layerkeep, monkeypatch):
    monkeypatch.setattr(demo, "RECIPE", override(demo.RECIPE, {"data.tasks": 2, "training.epochs": 1}))
    printed = layerkeep("demo").out
    places = [printed.index(text) for text in ("backbone.fc1", "κ", *demo.CANDIDATES)]
    assert places == sorted(places)


def test_a_strength_is_chosen_on_validation_data(monkeypatch):
    results = run_recipe(override(demo.RECIPE, {"training.epochs": 1}))

    def opposed(recipe, **_):
        weak = recipe.protection.strength == 3
        accuracies = {"validation": float(not weak), "test": float(weak)}
        return results.model_copy(
            update={
                split: results.test.model_copy(update={"average_accuracy": accuracy})
                for split, accuracy in accuracies.items()
            }
        )

    monkeypatch.setattr(demo, "run_recipe", opposed)
    assert demo.try_method("uniform EWC", "cpu", lambda *_: None).recipe.protection.strength == 30
