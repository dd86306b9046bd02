"""All or nothing, with small files in place of a model."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import sys

import pytest

from layerkeep import LayerkeepError
from layerkeep.apps.classifier.folder.manifest import ModelFolder, Origin, Provenance, Source
from layerkeep.apps.classifier.folder.update_summary import UpdateSummary
from layerkeep.apps.classifier.folder.writer import roll_back, writing

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")  # the child only writes files

FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod"}


def save(place):
    (place / "network").mkdir()
    (place / "network" / "weights").write_text(f"weights {place.name}")
    (place / "state").touch(0o600)
    (place.parents[1] / "shared" / place.name / "part").write_text("part")
    return ["1/part"]


def update(path, versions=1, change=0.1):
    account = UpdateSummary(
        samples=1,
        new_classes=[],
        known_classes=[],
        validation_samples=0,
        validation_accuracy=None,
        drift=None,
        moved_layers={"stem": change},
        kept_samples=0,
        warnings=[],
        seconds=0,
    )
    with writing(path) as writer:
        for _ in range(versions):
            added = writer.add(Provenance(action="learn", data="data", settings={}, account=account), save)
        writer.commit(Origin(model=Source(name="tiny")), added.number)


def whole_versions(path):
    if not (path / "layerkeep.json").exists():
        return 0
    folder = ModelFolder(path)
    return len([folder.verified(version) for version in folder.manifest.versions])


def assert_tidy(path, versions):
    assert {entry.name for entry in path.iterdir()} - {".layerkeep.lock"} == {
        "layerkeep.json",
        "shared",
        "versions",
    }
    for root in ("versions", "shared"):
        assert sorted(int(entry.name) for entry in (path / root).iterdir()) == [*range(1, versions + 1)]


def in_a_child(work):
    """Its exit status. An audit hook cannot be removed, and a kill needs a process to take."""
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def stop_at_each_file_operation(root, before, added):
    """For each, leave the folder as a kill finds it, and as it is once Ctrl-C has been handled."""
    left = -1

    def count_down(event, _):
        nonlocal left
        if event in FILE_EVENTS and (left := left - 1) == -1:
            if path.exists():
                shutil.copytree(path, root / f"killed-{step}")
            raise KeyboardInterrupt

    sys.addaudithook(count_down)
    for step in itertools.count():
        path = root / f"interrupted-{step}"
        if before:
            update(path)
        left = step
        with contextlib.suppress(KeyboardInterrupt):
            update(path, added)
            return


@pytest.mark.parametrize(("before", "added"), [(0, 2), (1, 1)])
def test_a_stop_at_any_file_operation_leaves_all_or_nothing(tmp_path, monkeypatch, before, added):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # slow, and only a power cut needs it
    assert in_a_child(lambda: stop_at_each_file_operation(tmp_path, before, added)) == 0
    for stop in ("killed", "interrupted"):
        outcomes = set()
        for path in tmp_path.glob(f"{stop}-*"):
            outcomes.add(found := whole_versions(path))
            update(path)
            assert whole_versions(path) == found + 1
            assert_tidy(path, found + 1)
        assert outcomes == {before, before + added}


def test_a_killed_writer_frees_its_lock_and_the_next_cleans_up(tmp_path):
    def killed():
        with writing(tmp_path) as writer:
            writer.add(Provenance(**dict(writer.existing.manifest.in_use)), save)
            signal.raise_signal(signal.SIGKILL)

    update(tmp_path)
    assert in_a_child(killed) == -signal.SIGKILL
    assert (tmp_path / "versions" / "2").exists() and whole_versions(tmp_path) == 1
    roll_back(tmp_path, 1)
    assert_tidy(tmp_path, 1)


def test_a_second_writer_is_refused_while_readers_go_on(tmp_path):
    update(tmp_path)
    with writing(tmp_path) as writer:
        writer.add(Provenance(**dict(writer.existing.manifest.in_use)), save)
        for change in (update, roll_back):
            with pytest.raises(LayerkeepError, match="Another process is writing"):
                change(tmp_path)
        assert (tmp_path / "versions" / "2" / "state").exists()
        assert whole_versions(tmp_path) == 1
    assert_tidy(tmp_path, 1)


@pytest.mark.parametrize(
    "name", ["a.txt", ".git/HEAD", "versions", "versions/1/a", "shared/1/a", "layerkeep.json"]
)
def test_a_folder_of_other_things_is_never_written_into(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(LayerkeepError, match=r"not a model folder|not from layerkeep"):
        update(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


def test_an_old_copy_of_the_list_costs_no_version(tmp_path):
    update(tmp_path)
    old = (tmp_path / "layerkeep.json").read_bytes()
    update(tmp_path)
    (tmp_path / "layerkeep.json").write_bytes(old)
    with pytest.raises(LayerkeepError, match="may be an old copy"):
        update(tmp_path)
    assert (tmp_path / "versions" / "2" / "state").exists()


def test_a_list_that_could_not_be_read_again_is_not_written(tmp_path):
    update(tmp_path)
    with pytest.raises(LayerkeepError, match="not finite"):
        update(tmp_path, change=float("nan"))
    assert whole_versions(tmp_path) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4, "versions": "of another shape"}, "format version 4.*Upgrade"),
        ({"format_version": "one"}, "damaged"),
        ({"current": 5}, "damaged"),
    ],
)
def test_a_newer_or_damaged_list_is_refused_by_readers_and_writers(tmp_path, change, message):
    update(tmp_path)
    path = tmp_path / "layerkeep.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    for use in (ModelFolder, update):
        with pytest.raises(LayerkeepError, match=message):
            use(tmp_path)


def test_every_file_gets_the_permissions_of_a_new_one(tmp_path):
    update(tmp_path)
    mode = (tmp_path / "layerkeep.json").stat().st_mode
    assert (tmp_path / "versions" / "1" / "state").stat().st_mode == mode


def test_rollback_follows_parents_and_loses_nothing(tmp_path):
    update(tmp_path, 2)
    assert roll_back(tmp_path) == (2, 1)
    with pytest.raises(LayerkeepError, match="first version"):
        roll_back(tmp_path)
    update(tmp_path)
    assert [version.number for version in ModelFolder(tmp_path).manifest.lineage()] == [1, 3]
    assert roll_back(tmp_path) == (3, 1)
    assert roll_back(tmp_path, 2) == (1, 2)
    assert whole_versions(tmp_path) == 3


@pytest.mark.parametrize(
    ("number", "message"), [(0, "no version 0"), (4, "no version 4"), (1, "deleted"), (2, "state is damaged")]
)
def test_rollback_refuses_a_version_that_cannot_be_used(tmp_path, number, message):
    update(tmp_path, 3)
    shutil.rmtree(tmp_path / "versions" / "1")
    (tmp_path / "versions" / "2" / "state").write_text("changed")
    with pytest.raises(LayerkeepError, match=message):
        roll_back(tmp_path, number)
    assert ModelFolder(tmp_path).manifest.current == 3
