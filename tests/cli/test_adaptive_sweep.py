"""`widen` and `drop` from end to end, on the digits."""

import json
import shutil
from pathlib import Path

import pytest
from tiny_sweeps import PoolInThisProcess, write_sweep

from layerkeep.apps.research.sweeps.folder import SweepFolder
from layerkeep.apps.research.sweeps.jobs import Conditions
from layerkeep.apps.research.sweeps.runner import run_sweep
from layerkeep.apps.research.sweeps.sweep_file import load_plan

pytestmark = pytest.mark.usefixtures("pool_in_this_process")
RECIPE = Path(__file__).parents[1] / "promises" / "stored-adaptive-sweep.toml"
CPU = Conditions(device="cpu")


def test_a_sweep_widens_drops_and_reports(layerkeep):
    def dry_run(*options):
        found = json.loads(layerkeep("sweep", RECIPE, "--dry-run", "--json", *options).out)
        return [found[key] for key in ("runs_to_train", "runs_undecided", "may_widen")]

    assert dry_run() == [3, 3, True]
    first = layerkeep("sweep", RECIPE, "--out", "out")
    assert first.status == 0 and "Widening the grid: ewc, strength = " in first.err
    assert "dropped" in first.out and "dropped." in first.err and "yet to train" not in first.err
    assert first.err.count("A shared first task") == 2
    assert dry_run("--out", "out") == dry_run("--reuse", "out") == [0, 0, False]

    reused = json.loads(layerkeep("sweep", RECIPE, "--reuse", "out", "--out", "copy", "--json").out)
    shutil.rmtree("out")
    report = json.loads(layerkeep("report", "copy", "--json").out)
    assert report["cases"] == reused["cases"] and report["runs"]["pending"] == 0 < report["runs"]["dropped"]
    assert "1 finished, 1 dropped" in Path("copy/report.html").read_text(encoding="utf-8")


def test_a_sweep_stopped_after_every_job_ends_with_the_same_plan(tmp_path, monkeypatch):
    plan, whole, stopped = load_plan(RECIPE), SweepFolder(tmp_path / "a"), SweepFolder(tmp_path / "b")
    pools = []

    def counted(*arguments):
        pools.append(PoolInThisProcess(*arguments))
        return pools[-1]

    def stop(_job, _record):
        raise InterruptedError

    monkeypatch.setattr("layerkeep.apps.research.sweeps.runner.LocalPool", counted)
    records = run_sweep(plan, whole, CPU)
    assert len(pools) == 1
    for _ in range(len(records) + len(plan.seeds)):
        with pytest.raises(InterruptedError):
            run_sweep(plan, stopped, CPU, ended=stop)
    run_sweep(plan, stopped, CPU, ended=stop)
    assert stopped.plan() == whole.plan()


def test_a_sweep_without_the_keys_has_the_settings_of_format_1(tmp_path):
    folder = SweepFolder(tmp_path / "out")
    folder.save_plan(load_plan(write_sweep(tmp_path), {"sweep.widen": 0}))
    stored = Path(__file__).parents[1] / "fixtures" / "sweep-format-1" / "sweep.json"
    found, expected = (json.loads(path.read_bytes()) for path in (folder.path / "sweep.json", stored))
    assert list(found) == list(expected) and found["format_version"] == 2
    assert found["settings"] == expected["settings"]
