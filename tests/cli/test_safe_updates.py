"""What `learn` holds back, what `evaluate` refuses to vouch for, and what a folder remembers of its data."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny_model_folders import FIXTURES, sample, save_start, write_data

import layerkeep as lk


@pytest.fixture(autouse=True)
def folders(tmp_path):
    """Both know the first ten samples of green, red, blue and white."""
    shutil.copytree(FIXTURES / "model-format-3" / "image", tmp_path / "shop")
    shutil.copytree(FIXTURES / "model-format-3" / "text", tmp_path / "desk")


def table(name, header, *rows):
    Path(name).write_text("\n".join([header, *rows]))
    return name


def texts(colour, label, numbers=range(10, 22)):
    return [f"{sample('text', colour, number)},{label}" for number in numbers]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (texts("red", "green") + texts("green", "red"), "of the earlier"),
        (texts("red", "red", range(10)), "10 of the 10 samples were learned before"),
        (texts("black", "Red"), "spell them alike"),
        (texts("black", "red;blue"), "--label-separator"),
    ],
    ids=["swapped", "repeated", "respelled", "several labels"],
)
def test_an_update_that_meets_an_objection_is_current_only_if_the_user_insists(
    layerkeep, document, rows, cause
):
    done = layerkeep("learn", "desk", table("t.csv", "text,label", *rows), "--json")
    found = json.loads(done.out)
    assert (done.status, found["version"], found["current"]) == (1, 3, 2)
    assert cause in " ".join(found["objections"]) and "layerkeep rollback desk 3" in done.err
    assert document("history", "desk")["current"] == 2
    forced = document("learn", "desk", "t.csv", "--force")
    assert (forced["parent"], forced["current"]) == (2, 4)
    assert document("rollback", "desk", 3)["version"] == 3


def test_a_first_update_that_meets_one_leaves_no_folder(layerkeep):
    data = table("t.csv", "text,label", *texts("red", "a"), *texts("blue", "b"), *texts("black", "a;b"))
    done = layerkeep("learn", "new", data, "--model", save_start("text", "bert"))
    assert done.status == 2 and "--force" in done.err and not Path("new").exists()


def test_only_unseen_samples_can_show_the_minimum_accuracy(layerkeep, document):
    learned = texts("red", "red", range(6))  # from before the backbone was last trained
    document(
        "learn", "desk", table("more.csv", "text,label", *texts("black", "black")), "--epochs", 1, "--force"
    )
    refused = layerkeep("evaluate", "desk", table("t.csv", "text,label", *learned), "--min-accuracy", 0.5)
    assert refused.status == 2 and "has learned 6 of these 6" in refused.err
    assert "flatters" in layerkeep("evaluate", "desk", "t.csv").out
    table(
        "t.csv",
        "text,label",
        *learned,
        *texts("red", "red", range(10, 13)),
        *texts("blue", "red", range(10, 13)),
    )
    done = layerkeep("evaluate", "desk", "t.csv", "--min-accuracy", 0.7, "--json")
    found = json.loads(done.out)
    assert (done.status, found["accuracy"], found["unseen_accuracy"], found["learned_samples"]) == (
        1,
        0.75,
        0.5,
        6,
    )


def test_a_folder_of_format_1_knows_a_whole_update_again(layerkeep, tmp_path):
    data = write_data("image", tmp_path / "january", ["red", "green"])
    assert (
        layerkeep("evaluate", FIXTURES / "model-format-1" / "image", data, "--min-accuracy", 0.5).status == 2
    )


def test_a_folder_remembers_the_columns_and_the_separator(layerkeep, document):
    def mails(name, first):
        labels = {"w4": "black", "w5": "black;red"}
        rows = [
            f"{word} {word} {word},w{first + n},{label},x" for word, label in labels.items() for n in range(6)
        ]
        return table(name, "Betreff,body,team,category", *rows)

    columns = ("--input-column", "Betreff", "--input-column", "body", "--label-column", "team")
    document("learn", "desk", mails("march.csv", 10), *columns, "--label-separator", ";")
    later = document("learn", "desk", mails("april.csv", 16))
    assert (later["new_classes"], later["known_classes"]) == ([], ["red", "black"])
    assert document("evaluate", "desk", mails("checks.csv", 22))["recall"]["black"] == 1
    assert document("predict", "desk", "checks.csv")["predictions"][0]["input"] == "w4 w4 w4\nw22"
    assert "lacks 'Betreff'" in layerkeep("predict", "desk", table("t.csv", "body", "w4")).err
    assert document("predict", "desk", table("t.csv", "text", "w4"))["predictions"][0]["input"] == "w4"


def test_a_folder_remembers_its_scale_for_16_bit_images(layerkeep, document):
    def save(name, value):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((8, 8), value, np.uint16)).save(name)
        return name

    for number in range(5):
        save(f"scans/dark/{number}.png", 200 + 16 * number)
        save(f"scans/pale/{number}.png", 3000 + 16 * number)
    document("learn", "shop", "scans", "--force")
    assert document("predict", "shop", save("alone.png", 230))["predictions"][0]["class"] == "dark"
    assert lk.load_model("shop").predict("alone.png") == "dark"
    assert "scale of 12 bits" in layerkeep("predict", "shop", save("bright.png", 60_000)).err


def test_a_text_that_is_cut_is_counted(layerkeep):
    fitting, long = " ".join(["w1"] * 6), " ".join(["w1"] * 7)
    assert layerkeep("predict", "desk", fitting).err == ""
    assert (
        "1 of the 2 texts are longer than 8 tokens"
        in layerkeep("predict", "desk", table("t.csv", "text", fitting, long)).err
    )


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_the_output_gives_one_message():
    with Path("/dev/full").open("w") as full:
        command = [
            sys.executable,
            "-m",
            "layerkeep",
            "history",
            FIXTURES / "model-format-3" / "text",
            "--json",
        ]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "No space left" in done.stderr
