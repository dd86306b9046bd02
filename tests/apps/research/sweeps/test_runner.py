import json
import shutil
from pathlib import Path

import pytest
from tiny_backbones import save_vit
from tiny_recipes import class_recipe, tiny_recipe
from tiny_sweeps import EWC, histories, plan_of

import layerkeep as lk
from layerkeep.apps.research.runs.experiment import Experiment
from layerkeep.apps.research.runs.runner import run_recipe
from layerkeep.apps.research.sweeps.folder import SweepFolder
from layerkeep.apps.research.sweeps.jobs import Conditions, Job, Outcome, first_task_of, work
from layerkeep.apps.research.sweeps.runner import run_sweep
from layerkeep.apps.research.sweeps.summary import Summary
from layerkeep.apps.research.sweeps.work import work_left

pytestmark = pytest.mark.usefixtures("pool_in_this_process")
CPU = Conditions(device="cpu")
GEOMETRIC = {"name": "geometric", "alpha": 2}
STORED = Path(__file__).parents[3] / "fixtures" / "sweep-format-1"


@pytest.fixture
def trained(monkeypatch):
    """The seed and the task of every training."""
    calls, train = [], Experiment.train

    def counting(self, task):
        calls.append((self.recipe.seed, task))
        train(self, task)

    monkeypatch.setattr(Experiment, "train", counting)
    return calls


def numbers(results):
    return results.model_dump(exclude={"seconds"})


def test_each_run_equals_a_run_alone_and_the_first_task_is_trained_once_a_seed(tmp_path, trained):
    plan = plan_of(tmp_path)
    records = run_sweep(plan, SweepFolder(tmp_path / "out"), CPU)
    assert [trained.count((seed, task)) for seed in (0, 1) for task in (0, 1)] == [1, 3, 1, 3]
    for name, recipe in plan.recipes.items():
        assert numbers(records[name].history.results()) == numbers(run_recipe(recipe, device="cpu"))


@pytest.mark.parametrize(
    "changes",
    [
        {"method": {"name": "tuna", "schedule": GEOMETRIC, "orthogonality": 1.0}, "model": "vit"},
        {"method": {"name": "tuna", "schedule": {"name": "measured", "beta": 1}}, "model": "vit"},
        {"method": {"name": "slca", "schedule": GEOMETRIC}, "protection.samples": 20, "model": "vit"},
        {"method": {"name": "replay", "memory": 10, "replayed": 3}, "protection.importance": "mas"},
        {"model": {"name": "resnet18", "width": 2}, "protection.importance": "l2", "profile.samples": 4},
        {"method": {"name": "frozen"}},
        {"method": {"name": "joint"}},
    ],
    ids=lambda changes: changes.get("method", changes.get("model"))["name"],
)
@pytest.mark.filterwarnings("ignore:A penalty alone")
def test_a_shared_first_task_changes_no_weight(changes, tmp_path, monkeypatch):
    if changes.get("model") == "vit":
        changes = changes | {"model": {"name": "pretrained", "source": save_vit(tmp_path)}}
    recipe = class_recipe({"training.steps": 4, "data.train_per_class": 12, "data.tasks": 2} | changes)
    first = work(Job("first", first_task_of(recipe), only_first=True), CPU, None)
    ends = []
    monkeypatch.setattr(Experiment, "close", lambda self: ends.append(self.model.state_dict()))
    shared, alone = (work(Job("run", recipe), CPU, start).record for start in (first, None))
    assert histories({"": shared}) == histories({"": alone})
    assert all(ends[0][name].equal(ends[1][name]) for name in ends[1])


@pytest.mark.parametrize("importance", ["si", "rwalk"])
def test_an_importance_that_watches_the_first_task_shares_none(importance):
    assert first_task_of(tiny_recipe({"protection.importance": importance})) is None


@pytest.mark.parametrize("change", [{"data_checksum": "other"}, {"environment": {"device": "cuda:0"}}])
def test_a_first_task_from_other_data_or_arithmetic_is_not_used(trained, change):
    first = work(Job("first", tiny_recipe(), only_first=True), CPU, None)
    stale = Outcome(first.record.model_copy(update=change), first.tensors)
    assert work(Job("run", tiny_recipe()), CPU, stale).record.status == "finished"
    assert trained.count((0, 0)) == 2


@pytest.mark.parametrize("damaged", [False, True])
def test_a_larger_grid_trains_only_what_is_new(tmp_path, trained, damaged):
    folder = SweepFolder(tmp_path / "out")
    before = run_sweep(plan_of(tmp_path), folder, CPU)
    for file in folder.path.glob("first-tasks/*.safetensors") if damaged else ():
        file.write_bytes(file.read_bytes()[:-4] + b"\1\2\3\4")
    trained.clear()
    after = run_sweep(plan_of(tmp_path, EWC.replace("[1, 100]", "[1, 10, 100]")), folder, CPU)
    assert sorted(trained) == [(seed, task) for seed in (0, 1) for task in range(0 if damaged else 1, 3)]
    assert len(after) == 8 and before.items() <= after.items()


def test_another_sweeps_runs_and_first_tasks_are_reused(tmp_path, trained):
    other = SweepFolder(tmp_path / "other")
    run_sweep(plan_of(tmp_path), other, CPU)
    trained.clear()
    plan, folder = plan_of(tmp_path, EWC.replace("[1, 100]", "[1, 7]")), SweepFolder(tmp_path / "out")
    run_sweep(plan, folder, CPU, others=[other])
    assert sorted(trained) == [(0, 1), (0, 2), (1, 1), (1, 2)]
    shutil.rmtree(other.path)
    assert len(folder.records(plan)) == 6


def test_a_stopped_sweep_keeps_its_finished_runs(tmp_path):
    plan, folder = plan_of(tmp_path), SweepFolder(tmp_path / "out")

    def stop(job, _record):
        if not job.only_first:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_sweep(plan, folder, CPU, ended=stop)
    left = work_left(plan, folder)
    assert (len(left.first_tasks), len(left.runs)) == (0, 5)


def test_diverged_and_failed_runs_are_shown_and_only_the_failed_are_tried_again(tmp_path):
    arms = """
    [sweep.arms.sound]
    [sweep.arms.diverging]
    training.lr = 1e20
    protection.strength = [1, 2]
    [sweep.arms.failing]
    protection.schedule = { name = "explicit", weights = { nowhere = 1 } }
    """
    plan, folder = plan_of(tmp_path, arms), SweepFolder(tmp_path / "out")
    summary = Summary(plan, run_sweep(plan, folder, CPU))
    assert summary.counts == {"finished": 1, "diverged": 2, "failed": 1, "pending": 0}
    assert any("Unknown layer 'nowhere'" in warning for warning in summary.warnings)
    assert [job.recipe.protection.schedule.name for job in work_left(plan, folder).runs] == ["explicit"]


def test_weights_that_overflow_only_in_consolidation_have_diverged():
    recipe = tiny_recipe({"training.lr": 1e25, "training.steps": 1, "protection.importance": "fisher"})
    record = work(Job("run", recipe), CPU, None).record
    assert record.status == "diverged" and "outputs overflow" in record.message


def test_an_unrelated_sweep_in_the_folder_is_warned_of_and_its_runs_are_kept(tmp_path):
    folder = SweepFolder(shutil.copytree(STORED, tmp_path / "stored"))
    with pytest.warns(lk.LayerkeepWarning, match="shares no run"):
        run_sweep(plan_of(tmp_path, "[sweep]", {"seed": 9}), folder, CPU)
    assert len(folder.records(plan_of(tmp_path))) == 6


@pytest.mark.parametrize(("file", "change"), [("sweep.json", {"seeds": [0]}), ("runs/*", {"history": None})])
def test_a_damaged_file_is_named(tmp_path, file, change):
    folder = SweepFolder(shutil.copytree(STORED, tmp_path / "stored"))
    path = next(folder.path.glob(file))
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(lk.LayerkeepError, match=f"{path.name} is damaged"):
        folder.records(folder.plan())


def test_any_exception_only_fails_its_run(monkeypatch):
    monkeypatch.setattr(Experiment, "train", lambda *_: 1 / 0)
    record = work(Job("run", tiny_recipe()), CPU, None).record
    assert (record.status, record.message) == ("failed", "ZeroDivisionError: division by zero")


def test_a_runs_warnings_come_back():
    record = work(Job("run", class_recipe({"protection.importance": "l2"})), CPU, None).record
    assert record.warnings[0].startswith("A penalty alone does little")


def test_a_foreign_or_busy_or_newer_folder_is_left_as_it_is(tmp_path):
    plan, folder = plan_of(tmp_path), SweepFolder(tmp_path / "out")
    with pytest.raises(lk.LayerkeepError, match="not a sweep folder"):
        run_sweep(plan, SweepFolder(tmp_path), CPU)
    assert [path.name for path in tmp_path.iterdir()] == ["tiny.toml"]
    with folder.locked(), pytest.raises(lk.LayerkeepError, match="Another process"):
        run_sweep(plan, folder, CPU)
    (folder.path / "sweep.json").write_text('{"format_version": 3}')
    with pytest.raises(lk.LayerkeepError, match="Upgrade layerkeep"):
        run_sweep(plan, folder, CPU)
    assert json.loads((folder.path / "sweep.json").read_text()) == {"format_version": 3}


def test_a_folder_of_format_1_opens_whole_and_its_runs_count_as_done(tmp_path):
    folder = SweepFolder(shutil.copytree(STORED, tmp_path / "stored"))
    plan = folder.plan()
    assert Summary(plan, folder.records(plan)).verdict == json.loads((STORED / "verdict.json").read_text())
    assert work_left(plan_of(tmp_path), folder).runs == []
    (folder.path / "sweep.json").unlink()
    assert len(run_sweep(plan, folder, CPU, ended=pytest.fail)) == 6
