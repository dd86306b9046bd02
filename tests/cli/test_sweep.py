import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_recipes import TINY_TOML
from tiny_sweeps import write_sweep

pytestmark = pytest.mark.usefixtures("pool_in_this_process")


def scalars(folder, tag):
    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def test_a_dry_run_counts_the_work_and_writes_nothing(layerkeep, tmp_path):
    found = json.loads(layerkeep("sweep", write_sweep(tmp_path), "--dry-run", "--json").out)
    assert [
        found[key] for key in ("setting_count", "run_count", "runs_to_train", "first_tasks_to_train")
    ] == [
        3,
        6,
        6,
        2,
    ]
    assert not Path("runs").exists()


def test_a_sweep_gives_its_verdict_its_report_and_its_boards(layerkeep, tmp_path):
    recipe = write_sweep(tmp_path)
    first = layerkeep("sweep", recipe, "--json")
    document = json.loads(first.out)
    assert first.status == 0 and "[6/6]" in first.err and "on the edge of its grid" in first.err
    assert document["runs"]["finished"] == 6 and Path(document["report"]) == Path("runs/tiny/report.html")
    assert "0 to train" in layerkeep("sweep", recipe, "--dry-run").out

    Path(document["report"]).write_text("mine")
    again = layerkeep("sweep", recipe, "--tensorboard")
    assert again.status == 0 and "would be lost" in again.err
    assert document["verdict"][0] in again.out and "[1/6]" not in again.err
    (board,) = Path("runs/tiny/tensorboard").glob("plain-seed-1-*")
    accuracy = document["cases"][0]["arms"][0]["chosen"]["test"]["average_accuracy"]["values"][1]
    assert scalars(board, "test/average_accuracy")[-1] == (3, pytest.approx(accuracy))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "training.lr=1e20"], "No run finished: 6 diverged"),
        (["--reuse", "nowhere"], "holds no sweep"),
        (["--jobs", "2", "--scheduler", "tcp://127.0.0.1:1"], "a cluster has its own workers"),
    ],
)
def test_a_mistake_exits_with_2(layerkeep, tmp_path, arguments, message):
    finished = layerkeep("sweep", write_sweep(tmp_path), *arguments)
    assert finished.status == 2 and message in finished.err and finished.out == ""


def test_a_run_logs_each_task_to_tensorboard_once(layerkeep, tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY_TOML)
    for _ in range(2):
        results = json.loads(layerkeep("run", "tiny.toml", "--out", "out", "--tensorboard", "--json").out)
    first_task = [
        (learned, pytest.approx(row[0])) for learned, row in enumerate(results["accuracy_matrix"], 1)
    ]
    assert scalars("out/tensorboard", "test/task 1") == first_task
    assert [step for step, _ in scalars("out/tensorboard", "loss/task 2")] == [10, 20, 30]
