import re
from pathlib import Path

import pytest
from tiny_recipes import tiny_recipe
from tiny_sweeps import plan_of, write_sweep

import layerkeep as lk
from layerkeep.apps.research.runs.recipe_file import load_recipe
from layerkeep.apps.research.sweeps.sweep_file import Sweep, load_plan

ROOT = Path(__file__).resolve().parents[4]
GEOMETRIC = '[protection]\nimportance = "fisher"\nschedule = { name = "geometric", alpha = 3 }\n'


def recipes(plan, arm=None):
    return [plan.recipes[each.runs[0]] for each in plan.settings if arm in (None, each.arm)]


def test_the_grid_is_the_product_of_its_keys_and_the_seeds(tmp_path):
    grid = '[sweep]\nseeds = [4, 2]\n[sweep.grid]\ntraining.lr = [0.1, 0.2]\n"model.hidden" = [[8], [8, 4]]'
    plan = plan_of(tmp_path, grid)
    assert list(plan.recipes.values()) == [
        tiny_recipe({"training.lr": lr, "model.hidden": hidden, "seed": seed})
        for lr in (0.1, 0.2)
        for hidden in ([8], [8, 4])
        for seed in (4, 2)
    ]


def test_without_seeds_the_recipe_has_its_own(tmp_path):
    assert plan_of(tmp_path, "[sweep]", {"seed": 7}).seeds == [7]


def test_an_arm_overrides_the_shared_grid_or_leaves_it(tmp_path):
    plan = plan_of(
        tmp_path,
        GEOMETRIC
        + """
        [sweep.grid]
        protection.strength = [1, 2]
        [sweep.arms.shared]
        [sweep.arms.own]
        protection.strength = 5
        [sweep.arms.none]
        protection = ""
        """,
    )
    assert plan.baseline == "shared"
    assert [recipe.protection.strength for recipe in recipes(plan, "shared")] == [1, 2]
    assert [recipe.protection.strength for recipe in recipes(plan, "own")] == [5]
    assert recipes(plan, "none") == [tiny_recipe()]


def test_a_table_of_another_kind_drops_the_old_keys_and_one_of_the_same_keeps_them(tmp_path):
    plan = plan_of(
        tmp_path,
        GEOMETRIC
        + """
        [sweep.grid]
        protection.schedule.alpha = [2, 4]
        [sweep.arms.linear]
        protection.schedule = { last = [0.1, 0.5], name = "linear" }
        model.name = "mlp"
        [sweep.arms.cnn]
        model.name = "small-cnn"
        """,
    )
    assert [recipe.protection.schedule.last for recipe in recipes(plan, "linear")] == [0.1, 0.5]
    assert recipes(plan, "linear")[0].model.hidden == [32]
    assert [recipe.protection.schedule.alpha for recipe in recipes(plan, "cnn")] == [2, 4]


def test_an_empty_table_adds_the_table_and_layer_names_keep_their_dots(tmp_path):
    plan = plan_of(
        tmp_path,
        """
        [sweep.arms.keeper]
        protection = {}
        [sweep.arms.explicit]
        protection.schedule = { name = "explicit", weights = { "backbone.fc1" = 2 } }
        """,
    )
    assert recipes(plan, "keeper") == [tiny_recipe({"protection": {}})]
    assert recipes(plan, "explicit")[0].protection.schedule.weights == {"backbone.fc1": 2}


def test_cases_repeat_the_arms_and_equal_recipes_are_one_run(tmp_path):
    plan = plan_of(
        tmp_path,
        """
        [sweep.cases.narrow]
        model.hidden = [4]
        [sweep.cases.deep]
        model.hidden = [4, 4]
        [sweep.arms.first]
        training.lr = [0.1, 0.1]
        [[sweep.arms.second]]
        training.lr = 0.1
        [[sweep.arms.second]]
        training.lr = 0.2
        """,
    )
    assert [each.case for each in plan.settings] == ["narrow"] * 3 + ["deep"] * 3
    assert [recipe.model.hidden for recipe in plan.recipes.values()] == [[4], [4], [4, 4], [4, 4]]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ("", "has no [sweep] table"),
        ("[sweep]\nseed = [1]", "Did you mean 'seeds'?"),
        ("[sweep]\nseeds = [1, 1]", "holds one twice"),
        ("[sweep]\nseeds = []", "seeds: List should have at least 1"),
        ("[sweep]\nmetric = 'forgeting'", "Did you mean 'forgetting'?"),
        ("[sweep]\nbaseline = 'unifrom'\n[sweep.arms.uniform]", "Did you mean 'uniform'?"),
        ("[[sweep.arms]]\nname = 'a'", "a table of its own name"),
        ("[sweep.grid]\nseed = [0, 1]", "sweep.seeds"),
        ("[sweep.grid]\ntraining.lr = []", "no values for training.lr"),
        ("[sweep.grid]\ntraining.lr = [0.1, -1]", "(all, training.lr = -1) is not valid"),
        ("[sweep.grid]\ntraining.rate = [0.1]", "Unknown key 'rate'"),
        ("[sweep.grid]\nprotection.importance = ['fisher', 'fischer']", "Did you mean 'fisher'?"),
        ("[sweep.grid]\ndata.validation = 0\ntraining.lr = [0.1, 0.2]", "no validation data"),
        ("[sweep.grid]\ndata.validation = [0.1, 0.2]", "different validation data"),
        ("[sweep.grid]\ndata.train_per_class = [10, 100]", "different validation data"),
        ("[sweep.arms.a]\n[sweep.arms.b]\ndata.tasks = 2", "different test data"),
        (
            "[sweep.grid]\nmodel.hidden = [[2]]\n[sweep.arms.a]\nmodel.name = 'small-cnn'",
            "No arm has a place",
        ),
        ("[sweep.cases.a]\ntraining.lr = 1\n[sweep.grid]\ntraining.lr = [2]", "training.lr would be lost"),
        (
            "[sweep.cases.a]\nprotection = ''\n[sweep.grid]\nprotection.strength = 2",
            "protection would be lost",
        ),
        (
            "[sweep.cases.a]\nmodel.hidden = [2]\n[sweep.grid]\nmodel.name = 'resnet18'",
            "hidden would be lost",
        ),
        (
            f"[sweep.grid]\ntraining.steps = {[*range(1, 400)]}\ndata.tasks = {[*range(1, 400)]}",
            "over 100,000",
        ),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_is_named_before_any_training(tmp_path, tables, message):
    with pytest.raises(lk.LayerkeepError, match=re.escape(message)):
        plan_of(tmp_path, tables)


@pytest.mark.parametrize(("key", "value"), [("protection.strength", 3), ("seed", 0), ("protection", None)])
def test_a_change_that_the_sweep_would_undo_is_refused(tmp_path, key, value):
    with pytest.raises(lk.LayerkeepError, match=f"--set {key} would be lost"):
        plan_of(tmp_path, overrides={key: value})


def test_a_change_holds_wherever_its_table_is_kept(tmp_path):
    plan = plan_of(tmp_path, overrides={"protection.samples": 5})
    assert [each.protection and each.protection.samples for each in recipes(plan)] == [None, 5, 5]


def test_an_arm_that_names_a_kind_takes_the_shared_keys_of_that_kind(tmp_path):
    arms = "".join(
        f"[sweep.arms.{name}]\nprotection.schedule.name = '{name}'\n" for name in ("uniform", "geometric")
    )
    plan = plan_of(tmp_path, GEOMETRIC + "[sweep.grid]\nprotection.schedule.alpha = [2, 4]\n" + arms)
    assert [getattr(each.protection.schedule, "alpha", None) for each in recipes(plan)] == [None, 2, 4]


def test_a_list_of_tables_is_known_by_their_keys(tmp_path):
    plan = plan_of(tmp_path, '[sweep.grid]\nprotection.schedule = [{ name = "linear", last = 0.5 }]')
    assert plan.settings[0].values == {"protection.schedule.name": "linear", "protection.schedule.last": 0.5}


def test_run_takes_a_sweep_file_only_without_its_sweep(tmp_path):
    with pytest.raises(lk.LayerkeepError, match="layerkeep sweep"):
        load_recipe(write_sweep(tmp_path))
    assert load_recipe(write_sweep(tmp_path), {"sweep": None}).protection.importance == "fisher"


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*/paper/*.toml")), ids=lambda path: path.stem)
def test_the_papers_experiments_are_valid_at_both_scales_and_state_their_compute(path):
    assert load_plan(path).recipes
    assert re.search(r"# Compute: .*\d", path.read_text(encoding="utf-8"))
    name = path.stem.removesuffix("-full")
    assert (ROOT / f"recipes/full/paper/{name}-full.toml").exists()
    assert (ROOT / f"recipes/reduced/paper/{name}.toml").exists()
    assert f"`{name}`" in (ROOT / "docs/results/paper.md").read_text(encoding="utf-8")


def test_the_docs_name_every_key():
    text = (ROOT / "docs/reference/recipes.md").read_text(encoding="utf-8")
    assert [key for key in Sweep.model_fields if f"`{key}" not in text] == []
