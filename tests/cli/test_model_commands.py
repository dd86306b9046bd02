"""learn, evaluate, predict, history, rollback and export"""

import csv
import io
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers
from tiny_model_folders import probes, sample, save_start, two_updates, write_data

import layerkeep as lk
from layerkeep.apps.classifier.learning.learner import Learner


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    two_updates("image", root / "shop", root)
    write_data("image", root / "march", ["black", "red"], first=10)
    return root


@pytest.fixture
def shop(made, tmp_path):
    """A copy in the working folder, so every test also uses a folder that has moved."""
    return shutil.copytree(made / "shop", tmp_path / "shop")


def content(folder):
    files = [path for path in folder.rglob("*") if path.name != ".layerkeep.lock"]
    return {path: path.is_file() and path.read_bytes() for path in files}


def test_learn_gives_an_account_and_may_repeat_its_first_options(layerkeep, document, made):
    options = ("--model", made / "tiny", "--image-size", 8, "--epochs", 1)
    first = layerkeep("learn", "new/shop", made / "january", *options)
    assert first.status == 0, first.err
    for line in ("Version 1", "green, red", "validation accuracy", "forecast drift", "layers that moved"):
        assert line in first.out
    second = document("learn", "new/shop", made / "march", *options, "--budget", 0.5)
    assert (second["version"], second["new_classes"], second["known_classes"]) == (2, ["black"], ["red"])
    assert document("history", "new/shop")["versions"][1]["settings"]["budget"] == 0.5


def test_warnings_point_to_rollback(layerkeep, shop, tmp_path):
    done = layerkeep("learn", "shop", write_data("image", tmp_path / "few", ["black"], each=2))
    assert done.status == 0
    assert "Warning: " in done.err and "layerkeep rollback shop" in done.err


def test_an_own_classifier_becomes_version_1_with_the_first_update_or_not_at_all(
    layerkeep, document, made, tmp_path
):
    own = transformers.AutoModelForImageClassification.from_pretrained(save_start("image", "own", classes=2))
    processor = transformers.AutoImageProcessor.from_pretrained("own")
    with torch.no_grad():
        features = own.vit(**processor(probes("image")[:2], return_tensors="pt")).last_hidden_state[:, 0]
        own.classifier.weight.copy_(features - features.mean(0))
    own.save_pretrained("own")
    Path("names.txt").write_text("red \r\ngreen\r\n\r\n", encoding="utf-16")
    options = ("--model", "own", "--calibration", made / "january", "--classes", "names.txt", "--epochs", 1)
    broken = write_data("image", tmp_path / "broken", ["blue"])
    (broken / "blue" / "0.png").write_text("no image")
    assert "0.png" in layerkeep("learn", "shop", broken, *options).err
    assert not Path("shop").exists()

    learned = document("learn", "shop", made / "february", *options)
    assert (learned["version"], learned["adopted"]["new_classes"]) == (2, ["red", "green"])
    assert document("learn", "shop", made / "march", *options)["version"] == 3
    assert document("evaluate", "shop", made / "january")["by_class"]["red"]["version"] == 1
    assert list(document("classes", "shop", "--merge", "green", "blue")["classes"]) == [
        "red",
        "blue",
        "white",
        "black",
    ]
    assert lk.load_model("shop").predict(probes("image")[0]) == "red"
    document("rollback", "shop", 1)
    assert lk.load_model("shop").classes == ["red", "green"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("learn new {made}/march", "--model"),
        ("learn new {made}/none --model {made}/tiny", "none"),
        ("learn new {made}/march --model nothing", "nothing"),
        ("learn new {made}/march --model {made}/tiny --classes names.txt", "--calibration"),
        ("learn new {made}/march --model {made}/tiny --classes no.txt --calibration {made}/march", "no.txt"),
        ("learn {made}/march shop", "not a model folder"),
        ("learn shop/layerkeep.json {made}/march", "is a file"),
        ("learn shop {made}/march --model timm/other", "another --model (tiny)"),
        ("learn shop {made}/march --image-size 16", "another --image-size (8)"),
        ("learn shop {made}/march --calibration {made}/january", "without --calibration"),
        ("learn shop {made}/march --budget 0", "--budget"),
        ("learn shop {made}/march --device abacus", "no device"),
        ("evaluate new {made}/march", "no folder new"),
        ("predict shop none.png", "none.png"),
        ("predict shop {made}/march --csv --json", "exclude each other"),
        ("predict shop {made}/march --version 3", "no version 3"),
        ("predict shop {made}/march --reject 5", "as in 0.05"),
        ("evaluate shop {made}/march --min-accuracy 90", "as in 0.9"),
        ("evaluate shop {made}/march --html shop/layerkeep.json", "would be lost"),
        ("compare shop {made}/march 1 2 3", "at most two"),
        ("classes shop --remove gren", "Did you mean 'green'"),
        ("classes new --remove green", "no folder new"),
        ("learn shop {made}/march --correct", "does not recognise 20"),
        ("learn new {made}/march --correct", "no folder new"),
        ("history {made}/march", "not a model folder"),
        ("rollback new", "no folder new"),
        ("export shop shop", "not an empty folder"),
        ("export shop shop/versions/3", "among the versions"),
    ],
)
def test_a_mistake_exits_with_2_and_changes_nothing(layerkeep, shop, made, tmp_path, arguments, message):
    before = content(tmp_path)
    done = layerkeep(*(word.format(made=made) for word in arguments.split()))
    assert (done.status, done.out) == (2, "")
    assert message in done.err
    assert content(tmp_path) == before


def test_other_weights_under_the_same_name_are_another_model(layerkeep, shop, made):
    done = layerkeep("learn", "shop", made / "march", "--model", save_start("image", "tiny", classes=3))
    assert done.status == 2 and "another --model" in done.err


@pytest.mark.parametrize("folder", ["shop", "new"])
def test_ctrl_c_while_saving_changes_nothing(layerkeep, shop, made, tmp_path, monkeypatch, folder):
    before, save = content(tmp_path), Learner.save

    def interrupted(learner, place):
        save(learner, place)
        signal.default_int_handler(signal.SIGINT, None)

    monkeypatch.setattr(Learner, "save", interrupted)
    assert layerkeep("learn", folder, made / "march", "--model", made / "tiny", "--epochs", 0).status == 130
    assert content(tmp_path) == before


@pytest.mark.parametrize("command", ["learn shop", "learn new", "rollback shop", "export shop out"])
def test_a_full_disk_changes_nothing(layerkeep, shop, made, tmp_path, command):
    resource = pytest.importorskip("resource")
    before, limits = content(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    more = [made / "march", "--model", made / "tiny", "--epochs", 0] * command.startswith("learn")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        done = layerkeep(*command.split(), *more)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert done.status == 2 and "write" in done.err
    assert content(tmp_path) == before


def test_the_folder_holds_only_json_and_safetensors_and_no_path_of_this_machine(made):
    files = {path: data for path, data in content(made / "shop").items() if data}
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    assert [path for path, data in files.items() if str(made).encode() in data] == []


def test_a_damaged_file_is_named_and_an_earlier_version_still_works(layerkeep, document, shop, made):
    file = shop / "versions" / "2" / "network" / "head.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    for command in ("learn", "evaluate", "predict"):
        done = layerkeep(command, "shop", made / "march")
        assert done.status == 2 and "head.safetensors is damaged" in done.err
    assert document("rollback", "shop") == {"version": 1, "previous": 2}
    assert document("evaluate", "shop", made / "january")["accuracy"] == 1


def test_a_deleted_version_stays_in_the_history_and_is_not_needed(layerkeep, document, shop, made):
    shutil.rmtree(shop / "versions" / "1")
    assert document("learn", "shop", made / "march", "--epochs", 0)["version"] == 3
    history = document("history", "shop")
    assert (history["model"], history["current"]) == ("tiny", 3)
    rows = [(row["data"], row["parent"], bool(row["bytes"])) for row in history["versions"]]
    assert rows == [("january", None, False), ("february", 1, True), ("march", 2, True)]
    assert all(text in layerkeep("history", "shop").out for text in ("deleted", "* 3", "february"))


def test_evaluate_counts_by_class_and_update_and_names_unknown_classes(layerkeep, document, shop, tmp_path):
    checks = write_data("image", tmp_path / "checks", ["red", "blue", "black"], each=2)
    sample("image", "green", 0).save(checks / "red" / "mislabelled.png")
    found = document("evaluate", "shop", checks)
    assert (found["accuracy"], found["known_accuracy"], found["samples"]) == (4 / 7, 4 / 5, 7)
    assert found["unknown_classes"] == ["black"]
    assert found["by_class"] == {
        "red": {"samples": 3, "accuracy": 2 / 3, "version": 1},
        "blue": {"samples": 2, "accuracy": 1, "version": 2},
        "black": {"samples": 2, "accuracy": 0, "version": None},
    }
    assert [(row["data"], row["accuracy"]) for row in found["by_update"]] == [
        ("january", 2 / 3),
        ("february", 1),
    ]
    printed = layerkeep("evaluate", "shop", checks)
    assert "57.1% of 7 samples" in printed.out and "black" in printed.err

    assert "rollback shop 2" in layerkeep("rollback", "shop").out
    assert document("evaluate", "shop", checks)["unknown_classes"] == ["black", "blue"]


def test_evaluate_takes_the_test_split_where_there_is_one(document, shop, tmp_path):
    write_data("image", tmp_path / "set" / "train", ["red", "green"], each=2)
    write_data("image", tmp_path / "set" / "test", ["blue", "white"], each=1)
    assert list(document("evaluate", "shop", "set")["by_class"]) == ["blue", "white"]


def test_predict_takes_a_file_or_a_folder_and_prints_nothing_after_a_bad_image(
    layerkeep, document, shop, tmp_path
):
    photos = write_data("image", tmp_path / "photos", ["red", "white"], each=20)
    rows = document("predict", "shop", photos)["predictions"]
    assert len(rows) == 40 and all(row["class"] == Path(row["input"]).parent.name for row in rows)
    assert layerkeep("predict", "shop", "photos/red/0.png").out.split()[3::2] == ["red", "photos/red/0.png"]
    (photos / "white" / "z\x1b[2J.png").write_text("no image")
    done = layerkeep("predict", "shop", photos, "--csv")
    assert (done.status, done.out) == (2, "")
    assert "z\\x1b[2J.png" in done.err and "\x1b" not in done.err


def test_user_text_becomes_no_formula_and_no_terminal_command(layerkeep, document, made, tmp_path):
    names = {"red": "=1+1", "green": "a\x1b[2J[bold]"}
    data, text = write_data("text", tmp_path / "tickets", names), f"@ {sample('text', 'red', 0)}\x1b"
    commands = [
        ("learn", "desk", data, "--model", save_start("text", "bert"), "--max-length", 8, "--epochs", 0),
        ("evaluate", "desk", data),
        ("predict", "desk", data),
    ]
    for command in commands:
        done = layerkeep(*command)
        assert "a\\x1b[2J[bold]" in done.out and "\x1b" not in done.out + done.err
    header, row = csv.reader(io.StringIO(layerkeep("predict", "desk", text, "--csv").out))
    assert header == ["input", "class", "probability"]
    assert row[:2] == [f"'{text[:-1]}\\x1b", "'=1+1"]
    assert document("predict", "desk", text)["predictions"][0]["input"] == text
    assert "takes text" in layerkeep("evaluate", "desk", made / "march").err


@pytest.mark.parametrize("exists", [False, True])
def test_export_fills_a_new_or_empty_folder(document, shop, tmp_path, exists):
    if exists:
        Path("out").mkdir()
    exported = document("export", "shop", "out")
    assert exported["version"] == 2 and "head.safetensors" in exported["files"]
    assert sorted(path.name for path in Path("out").iterdir()) == exported["files"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "shop"]
