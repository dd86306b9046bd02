import inspect
import re
from pathlib import Path

import pytest
from tiny_recipes import TINY_TOML, tiny_recipe

import layerkeep as lk
from layerkeep.apps.research.runs.arguments import consolidate_arguments, keeper_arguments
from layerkeep.apps.research.runs.recipe import Protection, RecipeTable
from layerkeep.apps.research.runs.recipe_file import differences, load_recipe, override

ROOT = Path(__file__).resolve().parents[4]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sed": 1}, "Unknown key 'sed'. Did you mean 'seed'?"),
        ({"training.epoch": 1}, "training: Unknown key 'epoch'. Did you mean 'epochs'?"),
        ({"model.hiden": [3]}, "model: Unknown key 'hiden'. Did you mean 'hidden'?"),
        ({"protection.schedule": {"name": "geometric", "alfa": 2}}, "Did you mean 'alpha'?"),
        ({"protection.schedule": {"name": "geometric"}}, "protection.schedule.alpha: This is required"),
        ({"protection.schedule": {"alpha": 2}}, "protection.schedule: This table needs a name"),
        ({"protection.schedule": "uniform"}, "protection.schedule: This should be a table"),
        ({"model.name": "mediumcnn"}, "model: Unknown name 'mediumcnn'. Did you mean 'medium-cnn'?"),
        ({"data.name": "cifar-100"}, "data.name: Unknown value 'cifar-100'. Did you mean 'cifar100'?"),
        ({"training.lr": "0.1"}, "training.lr: Input should be a valid number, not '0.1'"),
        ({"training.lr": float("nan")}, "training.lr: Input should be a finite number"),
        ({"data.tasks": True}, "data.tasks: Input should be a valid integer"),
        ({"model.hidden": [8, 0]}, "model.hidden: Input should be greater than 0"),
        ({"training.epochs": 2}, "Give epochs or steps, not both"),
        ({"training.first_epochs": 2, "training.first_steps": 2}, "first_epochs or first_steps, not both"),
        ({"training.steps": None}, "as epochs or as steps"),
        ({"data": None}, "data: This is required"),
        ({"method.name": "joint", "protection": {}}, "Remove the [protection] table"),
        ({"method.name": "slca"}, "Set data.scenario to 'class'"),
        ({"method.name": "replay"}, "method.memory: This is required"),
        ({"training": None}, "needs a [training] table"),
        ({"data.tasks": None}, "Give the number of tasks"),
        ({"data.increment": 2}, "are for the stream 'split'"),
        ({"data.augment": ["corp"]}, "Did you mean 'crop'?"),
        ({"data.name": "text5"}, "Text needs a pretrained model"),
        ({"seed.value": 1}, "seed is a value, not a table"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(lk.LayerkeepError, match=re.escape(message)):
        tiny_recipe(overrides)


def test_a_recipe_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text(TINY_TOML, encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(path) == tiny_recipe()


@pytest.mark.parametrize(("content", "message"), [(b"[data\n", "line 1"), (b"\xff\xfe", "UTF-8")])
def test_a_file_that_is_not_toml_is_named(tmp_path, content, message):
    (tmp_path / "recipe.toml").write_bytes(content)
    with pytest.raises(lk.LayerkeepError, match=rf"recipe\.toml.*{message}"):
        load_recipe(tmp_path / "recipe.toml")


def test_an_override_changes_only_its_keys():
    recipe = tiny_recipe({"protection": {}})
    changed = override(recipe, {"seed": 3, "protection.strength": 10})
    assert differences(recipe, changed) == {"seed": (0, 3), "protection.strength": (None, 10)}
    assert override(changed, {"protection": None}).protection is None
    assert tiny_recipe({"protection.strength": None}).protection is None


def test_the_first_task_can_have_its_own_length():
    training = tiny_recipe({"training.first_epochs": 5}).training
    assert [training.steps_for(task, batches_per_epoch=7) for task in range(3)] == [35, 30, 30]


def test_an_empty_protection_table_passes_no_arguments():
    assert keeper_arguments(Protection()) == consolidate_arguments(Protection()) == {}


def test_every_argument_of_keeper_is_a_recipe_key():
    arguments = set(inspect.signature(lk.Keeper).parameters)
    # A recipe keeps no probes for a KL term, and where the state rests is not saved with it.
    assert arguments - {"model", "distillation", "state_device", "state_dtype"} <= set(
        Protection.model_fields
    )


@pytest.mark.parametrize(
    ("table", "schedule"),
    [
        ({"name": "uniform"}, lk.Uniform()),
        ({"name": "geometric", "alpha": 2}, lk.Geometric(2)),
        ({"name": "linear", "last": 0.1}, lk.Linear(0.1)),
        ({"name": "step", "after": 2, "weight": 0.5}, lk.Step(2, 0.5)),
        ({"name": "measured", "beta": 0.5, "remeasure": False}, lk.Measured(0.5, remeasure=False)),
        ({"name": "explicit", "weights": {"heads": 0}}, {"heads": 0}),
    ],
)
def test_each_schedule_can_be_written(table, schedule):
    assert keeper_arguments(tiny_recipe({"protection.schedule": table}).protection) == {"schedule": schedule}


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("recipes/*/*.toml")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_each_committed_recipe_is_valid_and_documented(path):
    assert load_recipe(path).data.validation > 0
    assert f"`{path.stem}`" in (ROOT / "docs/reference/recipes.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["frozen", "ewc", "keeper"])
def test_the_cifar_recipes_differ_only_in_the_method(name):
    first, second = (
        load_recipe(ROOT / f"recipes/reduced/cifar100-{each}.toml") for each in ("finetune", name)
    )
    assert set(differences(first, second)) <= {"method.name", "protection"}


def test_every_key_is_documented():
    page = (ROOT / "docs/reference/recipes.md").read_text(encoding="utf-8")
    bases = [base for base in RecipeTable.__subclasses__() if base.__module__ == RecipeTable.__module__]
    sections = [each for base in bases for each in (base, *base.__subclasses__())]
    keys = {key for section in sections for key in section.model_fields}
    assert {key for key in keys if not re.search(rf"`\[?{key}\]?`|\b{key} = ", page)} == set()
