import errno
import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
from run_folders import interrupt, outcome, run
from tiny_recipes import tiny_recipe

import layerkeep as lk
from layerkeep.apps.research.runs.recipe_file import parse_recipe
from layerkeep.apps.research.runs.run_folder import RunFolder

VERSION_1 = Path(__file__).parents[3] / "fixtures" / "run-format-1"
SHORT = {"training.steps": 12}
EWC = SHORT | {"protection.importance": "fisher", "protection.samples": 50}


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_finished_folder_holds_the_recipe_the_versions_and_the_results(tmp_path):
    recipe = tiny_recipe(EWC | {"seed": 7})
    results = run(recipe, tmp_path)
    assert set(snapshot(tmp_path)) == {
        "run.json",
        "progress.json",
        "results.json",
        "model-3.safetensors",
        "keeper-3.safetensors",
    }
    manifest = json.loads((tmp_path / "run.json").read_text())
    assert parse_recipe(manifest["recipe"]) == recipe
    assert manifest["recipe"]["training"]["momentum"] == 0.9
    assert manifest["environment"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert json.loads((tmp_path / "results.json").read_text()) == results.document()
    assert run(recipe, tmp_path, progress=lambda _: pytest.fail("trained again")) == results


@pytest.mark.parametrize(
    "overrides",
    [
        {"data.scenario": "task", "method.name": "frozen"},
        {"protection": {"samples": 50}, "training.optimizer": "adam", "training.lr": 0.01},
        {"protection": {"samples": 50, "budget": 0.05}},
        {"protection.importance": "si"},
        {"protection.importance": "rwalk"},
        EWC | {"protection.schedule": {"name": "measured", "beta": 0.5}},
    ],
    ids=["frozen", "adam", "budget", "si", "rwalk", "measured"],
)
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path, overrides):
    recipe = tiny_recipe(SHORT | overrides)
    run(recipe, tmp_path / "unbroken")
    interrupt(recipe, tmp_path / "broken")
    trained = set()
    run(recipe, tmp_path / "broken", progress=lambda progress: trained.add(progress.task))
    assert trained == {2, 3}
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "unbroken")


def test_a_full_disk_at_any_write_loses_no_finished_task(tmp_path, monkeypatch):
    recipe = tiny_recipe(EWC | {"data.tasks": 2})
    run(recipe, tmp_path / "unbroken")
    replace = Path.replace
    # run.json, three files for each task, and results.json.
    for failing in range(8):
        folder, writes = tmp_path / str(failing), itertools.count()

        def replace_or_fail(source, target, failing=failing, writes=writes):
            if next(writes) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return replace(source, target)

        with monkeypatch.context() as patch, pytest.raises(lk.LayerkeepError, match="No space left"):
            patch.setattr(Path, "replace", replace_or_fail)
            run(recipe, folder)
        steps = []
        run(recipe, folder, progress=steps.append)
        assert len({step.task for step in steps}) == 2 - max(failing - 1, 0) // 3
        assert outcome(folder) == outcome(tmp_path / "unbroken")


def test_what_a_kill_left_half_written_is_cleared(tmp_path):
    (tmp_path / ".run.json.1234abcd.tmp").write_text("{")
    (tmp_path / ".model-1.safetensors.1234abcd.tmp").write_text("half")
    run(tiny_recipe(SHORT), tmp_path)
    assert not list(tmp_path.glob("*.tmp"))


def test_a_second_writer_is_refused(tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(lk.LayerkeepError, match="Another process"):
        run(tiny_recipe(), tmp_path)
    assert snapshot(tmp_path) == {}


def test_a_folder_of_other_files_is_left_untouched(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(lk.LayerkeepError, match="not a run folder"):
        run(tiny_recipe(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]
    with pytest.raises(lk.LayerkeepError, match=r"Cannot use .* as a run folder"):
        run(tiny_recipe(), tmp_path / "results.json")
    assert (tmp_path / "results.json").read_text() == "mine"


def test_a_mended_recipe_takes_over_a_folder_with_no_finished_task(tmp_path):
    with pytest.raises(lk.LayerkeepError, match="diverged"):
        run(tiny_recipe({"training.lr": 1e20}), tmp_path)
    run(tiny_recipe(SHORT), tmp_path)
    assert parse_recipe(json.loads((tmp_path / "run.json").read_text())["recipe"]) == tiny_recipe(SHORT)


def test_a_recipe_that_keeper_refuses_leaves_no_folder(tmp_path):
    with pytest.raises(lk.LayerkeepError, match="Did you mean 'fisher'"):
        run(tiny_recipe({"protection.importance": "fischer"}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda f: edit(f / "run.json", recipe=tiny_recipe(EWC | {"seed": 4}).model_dump()),
            "seed is 4 there",
        ),
        (lambda f: edit(f / "run.json", data_checksum="0"), "another copy of the data"),
        (lambda f: edit(f / "run.json", format_version=2, recipe=[]), "Upgrade layerkeep"),
        (lambda f: (f / "run.json").write_text("[]"), "not from layerkeep"),
        (lambda f: (f / "progress.json").write_text('{"history":'), r"progress\.json is damaged"),
        (
            lambda f: (f / "model-1.safetensors").write_bytes(b"x"),
            r"model-1\.safetensors is missing or damaged",
        ),
        (lambda f: (f / "keeper-1.safetensors").unlink(), r"keeper-1\.safetensors is missing or damaged"),
    ],
)
def test_a_folder_that_cannot_be_resumed_says_why_and_stays_as_it_is(tmp_path, change, message):
    interrupt(tiny_recipe(EWC), tmp_path)
    change(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(lk.LayerkeepError, match=message):
        run(tiny_recipe(EWC), tmp_path)
    assert snapshot(tmp_path) == before


def test_a_folder_of_format_version_1_resumes(tmp_path):
    """Every later release must open this folder, which was stopped during task 2. Never write it anew."""
    folder = shutil.copytree(VERSION_1, tmp_path / "run")
    edit(folder / "run.json", environment={"torch": "2.0"})
    recipe = parse_recipe(json.loads((folder / "run.json").read_text())["recipe"])
    (first_row,) = json.loads((folder / "progress.json").read_text())["history"]["test"]["rows"]
    with pytest.warns(lk.LayerkeepWarning, match=r"began with torch 2\.0"):
        first, last = run(recipe, folder).test.accuracy_matrix
    assert first == first_row
    # The backbone is frozen, so the first task keeps its accuracy exactly if its weights were restored.
    assert last[0] == first[0] > 0.8
