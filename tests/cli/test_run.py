import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from tiny_recipes import TINY_TOML


@pytest.fixture
def recipe(tmp_path):
    path = tmp_path / "tiny.toml"
    path.write_text(TINY_TOML)
    return path


def test_version(layerkeep):
    assert layerkeep("--version").out == f"layerkeep {metadata.version('layerkeep')}\n"


def test_json_is_alone_on_standard_output_and_equals_the_saved_results(layerkeep, recipe):
    finished = layerkeep("run", recipe, "--json", "--out", "run [bold]")
    document = json.loads(finished.out)
    assert finished.status == 0
    assert document.pop("folder") == "run [bold]"
    assert document == json.loads(Path("run [bold]/results.json").read_text())
    assert 0.5 < document["average_accuracy"] <= 1
    assert "Task 3 of 3" in finished.err and "run [bold]" in finished.err


def test_the_tables_show_every_figure_whole_however_many_tasks(layerkeep, recipe):
    printed = layerkeep(
        "run", recipe, "--out", "run", "--set", "data.tasks=20", "--set", "training.steps=1"
    ).out
    results = json.loads(Path("run/results.json").read_text())
    rows = [line.split() for line in printed.splitlines()]
    assert ["20", *(f"{100 * value:.1f}" for value in results["accuracy_matrix"][-1])] in rows
    assert ["forgetting", *(f"{100 * s['forgetting']:.1f}" for s in (results, results["validation"]))] in rows


def test_a_recipe_finds_its_default_folder_again_and_a_changed_one_gets_its_own(layerkeep, recipe):
    first, again, other = (layerkeep("run", recipe, "--json", "--set", f"seed={seed}") for seed in (0, 0, 1))
    assert first.out == again.out and "finished run" in again.err
    assert json.loads(other.out)["folder"] != json.loads(first.out)["folder"]


def test_set_takes_toml_bare_words_and_nothing(layerkeep, recipe):
    settings = ["model.hidden=[8, 8]", "training.optimizer=adam", "training.steps=", "training.epochs = 1"]
    layerkeep("run", recipe, "--out", "run", *(f"--set={setting}" for setting in settings))
    saved = json.loads(Path("run/run.json").read_text())["recipe"]
    assert saved["model"]["hidden"] == [8, 8]
    assert [saved["training"][key] for key in ("optimizer", "steps", "epochs")] == ["adam", None, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.toml"], "Cannot read the recipe missing.toml"),
        (["tiny.toml", "--set", "training.l_r=1"], "Did you mean 'lr'?"),
        (["tiny.toml", "--set", "seed"], "KEY=VALUE"),
        (["tiny.toml", "--device", "gpu"], "no device 'gpu'"),
        (["tiny.toml", "--set", "data.name=mnist", "--data-dir", "."], "no complete copy of mnist"),
        (["tiny.toml", "--bogus"], "No such option"),
    ],
)
def test_a_mistake_exits_with_2_and_writes_nothing(layerkeep, recipe, arguments, message):
    finished = layerkeep("run", *arguments, "--json")
    assert (finished.status, finished.out) == (2, "")
    assert message in finished.err and "Traceback" not in finished.err
    assert list(Path.cwd().iterdir()) == [recipe]


def test_a_warning_is_a_plain_sentence(layerkeep, recipe):
    finished = layerkeep("run", recipe, "--set", "data.scenario=class", "--set", "protection.importance=l2")
    assert finished.err.startswith("Warning: A penalty alone") and ".py" not in finished.err


def test_a_killed_process_resumes_to_the_same_numbers(layerkeep, recipe):
    arguments = ["run", str(recipe), "--json", "--device=cpu", "--set=protection.importance=fisher"]
    arguments += ["--set=data.tasks=6", "--set=training.steps=50"]
    with subprocess.Popen(
        [sys.executable, "-m", "layerkeep", *arguments, "--out=killed"],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    ) as process:
        try:
            assert any(line.startswith("Task 2 of 6") for line in process.stderr)
        finally:
            process.kill()
    resumed, unbroken = layerkeep(*arguments, "--out=killed"), layerkeep(*arguments, "--out=unbroken")
    assert "Resuming killed after task" in resumed.err
    assert json.loads(resumed.out)["accuracy_matrix"] == json.loads(unbroken.out)["accuracy_matrix"]
    assert (
        Path("killed/model-6.safetensors").read_bytes() == Path("unbroken/model-6.safetensors").read_bytes()
    )
