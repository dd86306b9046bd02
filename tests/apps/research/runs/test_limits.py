import pytest
import torch
from tiny_recipes import TINY_TOML, tiny_recipe

import layerkeep as lk
from layerkeep import cli
from layerkeep.apps.classifier.network.starting import open_classifier
from layerkeep.apps.research.runs.recipe_file import load_recipe
from layerkeep.apps.research.runs.runner import run_recipe
from layerkeep.cli.options import parse_overrides


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "recipe.toml").write_text(TINY_TOML)
    return tmp_path / "recipe.toml"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = " + "[" * 5000 + "]" * 5000, "nested more than 32"),
        ("a = " + "{a = " * 100 + "1" + "}" * 100, "nested more than 32"),
        ("a" + ".a" * 100_000 + " = 1", "nested more than 32"),
        ("[a" + ' . "a b"' * 5000 + "]", "nested more than 32"),
        ("seed = " + "9" * 5000, "not valid TOML"),
        ("#" * (2 << 20), "1 MiB"),
    ],
    ids=["arrays", "tables", "key", "header", "number", "size"],
)
def test_a_file_past_a_limit_is_refused(text, message, recipe):
    recipe.write_text(text)
    with pytest.raises(lk.LayerkeepError, match=message):
        load_recipe(recipe)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.image_size=1025", "data.image_size may be at most 1,024"),
        (f"model.hidden=[8, {10**30}]", "model.hidden may be at most 65,536"),
        (f"model.hidden={[8] * 101}", "at most 100 layers"),
        ("model={name='resnet18', width=100000}", "model.width may be at most"),
        (f"training.batch_size={2**70}", "training.batch_size may be at most"),
        ("seed=" + "[" * 5000, "nested"),
        ("a." * 5000 + "a=1", "nested"),
    ],
    ids=["image", "wide", "long", "width", "batch", "value", "key"],
)
def test_a_setting_past_a_limit_is_refused(setting, message, recipe):
    with pytest.raises(lk.LayerkeepError, match=message):
        load_recipe(recipe, parse_overrides([setting]))


def test_a_network_of_too_many_weights_is_refused_before_it_is_built(tmp_path):
    with pytest.raises(lk.LayerkeepError, match="may have at most 500,000,000"):
        run_recipe(tiny_recipe({"model.hidden": [60_000] * 9}), out=tmp_path / "run")


@pytest.mark.parametrize(("kind", "option"), [("image", "image_size"), ("text", "max_length")])
def test_learn_refuses_a_size_before_it_loads_the_model(kind, option):
    with pytest.raises(lk.LayerkeepError, match=r"is 40000\..*at most"):
        open_classifier("./nowhere", kind, **{option: 40_000})


def test_a_command_that_runs_out_of_memory_says_so(monkeypatch, capsys):
    monkeypatch.setattr(cli, "app", lambda **_: torch.empty(2**58))
    with pytest.raises(SystemExit, match="2"):
        cli.main([])
    assert "Out of memory" in capsys.readouterr().err
