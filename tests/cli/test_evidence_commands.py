"""classes, compare, and what evaluate and predict add for those who ship a model"""

import csv
import io
import json
import re
import shutil
from pathlib import Path

import pytest
from tiny_model_folders import FIXTURES, probes, sample, write_data

import layerkeep as lk
from layerkeep.cli import output


@pytest.fixture(autouse=True)
def folders(tmp_path):
    """Both know green and red from version 1, and blue and white from version 2."""
    shutil.copytree(FIXTURES / "model-format-2" / "image", tmp_path / "shop")
    shutil.copytree(FIXTURES / "model-format-2" / "text", tmp_path / "desk")


@pytest.fixture
def checks(tmp_path):
    """One photo of the red ones is green."""
    folder = write_data("image", tmp_path / "checks", ["red", "green", "blue"], each=2, first=10)
    sample("image", "green", 15).save(folder / "red" / "<slip>.png")
    return "checks"


def test_evaluate_gives_precision_mistakes_a_page_and_an_exit_status(layerkeep, document, checks):
    found = document("evaluate", "shop", checks, "--min-accuracy", 0.85, "--html", "page.html")
    assert found["precision"] == {"green": 2 / 3, "red": 1, "blue": 1}
    assert found["recall"] == {"green": 1, "red": 2 / 3, "blue": 1}
    assert found["confused"] == [{"label": "red", "predicted": "green", "samples": 1}]
    assert [(each["input"], each["predicted"]) for each in found["mistakes"]] == [
        ("checks/red/<slip>.png", ["green"])
    ]
    page = Path("page.html").read_text()
    assert page.count("data:image/jpeg") == 1 and "&lt;slip&gt;" in page and "<slip>" not in page
    failed = layerkeep("evaluate", "shop", checks, "--min-accuracy", 0.85, "--version", 1)
    assert failed.status == 1 and "57.14% is below" in failed.err and "<slip>.png" in failed.out


def test_compare_lists_the_answers_that_changed_and_sees_through_a_new_name(layerkeep, document, checks):
    found = document("compare", "shop", checks, "--html", "page.html")
    assert (found["versions"], found["accuracy"], found["fixed"], found["broken"]) == (
        [1, 2],
        [4 / 7, 6 / 7],
        2,
        0,
    )
    assert [(each["input"], each["after"]) for each in found["changed"]] == [
        (f"checks/blue/{number}.png", ["blue"]) for number in (4, 5)
    ]
    assert Path("page.html").read_text().count("data:image/jpeg") == 2
    assert "0 fixed, 2 broken" in layerkeep("compare", "shop", checks, 2, 1).out
    document("classes", "shop", "--rename", "red", "rose")
    renamed = document("compare", "shop", checks)
    assert (renamed["changed"], renamed["accuracy"]) == ([], [6 / 7, 6 / 7])
    unlabelled = document("compare", "shop", "checks/blue/4.png", 1)
    assert (unlabelled["accuracy"], unlabelled["changed"][0]["after"]) == (None, ["blue"])


def test_checks_with_former_names_still_measure_later_versions(layerkeep, document, checks, tmp_path):
    document("classes", "shop", "--rename", "red", "pink")
    document("classes", "shop", "--merge", "pink", "white")
    document("classes", "shop", "--rename", "white", "pale")
    found = document("evaluate", "shop", checks, "--min-accuracy", 0.85)
    assert (found["unknown_classes"], found["recall"]["pale"]) == ([], 2 / 3)
    assert document("compare", "shop", checks)["accuracy"] == [6 / 7, 6 / 7]
    done = layerkeep("compare", "shop", write_data("image", tmp_path / "more", ["red", "black"], each=1))
    assert "'red' as 'pale'" in done.err and "count as mistakes: black." in done.err
    document("learn", "shop", write_data("image", tmp_path / "again", {"black": "red"}), "--force")
    assert document("evaluate", "shop", checks)["recall"]["red"] == 0


def test_classes_change_in_one_version_and_keep_the_version_that_taught_them(layerkeep, document, checks):
    changes = (
        "--rename",
        "red",
        "warm",
        "--rename",
        "green",
        "plant",
        "--merge",
        "white",
        "warm",
        "--remove",
        "blue",
    )
    changed = document("classes", "shop", *changes)
    assert changed["classes"] == {
        "plant": {"samples": 10, "version": 1},
        "warm": {"samples": 20, "version": 1},
    }
    assert lk.load_model("shop").predict(probes("image")[::3]) == ["warm", "warm"]
    assert "warm" in layerkeep("classes", "shop").out
    assert [each["action"] for each in document("history", "shop")["versions"]] == [
        "learn",
        "learn",
        "classes",
    ]
    assert "2 classes" in document("report", "shop")["verdict"][0]


def test_learn_corrects_photos_that_have_moved_to_another_folder(layerkeep, document, tmp_path):
    done = layerkeep("learn", "shop", write_data("image", tmp_path / "moved", {"white": "snow"}), "--correct")
    assert "corrected 10 of 10" in done.out
    assert list(document("classes", "shop")["classes"]) == ["green", "red", "blue", "snow"]


def test_rejection_is_off_unless_asked_for(layerkeep, document, tmp_path):
    model, known, black = lk.load_model("shop"), sample("image", "red", 3), sample("image", "black", 0)
    assert model.predict(black) in model.classes
    assert model.predict([known, black], reject=0.01) == ["red", None]
    data = write_data("image", tmp_path / "data", ["black"], each=2)
    assert document("predict", "shop", data, "--reject", 0.05)["predictions"][0]["class"] is None
    assert "(none of these)" in layerkeep("predict", "shop", data, "--reject", 0.05).out
    found = document("evaluate", "shop", data, "--reject", 0.05)
    assert (found["accuracy"], found["rejected"]) == (1, {"known": None, "unknown": 1})
    with pytest.raises(lk.LayerkeepError, match="cannot reject"):
        lk.load_model(FIXTURES / "model-format-1" / "image").predict(black, reject=0.05)


def test_predict_keeps_a_tables_other_columns_and_ranks_classes(layerkeep, document):
    texts = [sample("text", "blue", 20), sample("text", "red", 0) + " w30"]
    Path("t.csv").write_text(f"ticket_id,text,class,note,note\n007,{texts[0]},x,=1,a\n8,{texts[1]},,,b\n")
    rows = list(csv.DictReader(io.StringIO(layerkeep("predict", "desk", "t.csv", "--csv", "--top", 2).out)))
    assert list(rows[0])[:3] == ["input", "class", "probability"]
    kept = ("ticket_id", "class (given)", "note", "note (2)", "class", "class_1")
    assert [[row[name] for name in kept] for row in rows] == [
        ["007", "x", "'=1", "a", "blue", "blue"],
        ["8", "", "", "b", "red", "red"],
    ]
    found = document("predict", "desk", texts[0], "--top", 9, "--version", 1)
    model = lk.load_model("desk", version=1)
    expected = dict(zip(model.classes, model.probabilities(texts[0])[0].tolist(), strict=True))
    top = found["predictions"][0]["top"]
    assert found["version"] == 1 and top[0]["probability"] >= top[1]["probability"]
    assert {each["class"]: each["probability"] for each in top} == pytest.approx(expected, abs=1e-5)


def test_predict_loses_no_column_to_a_name_that_it_would_give_another(layerkeep):
    Path("t.csv").write_text("text,note,note,note (2),class,class (given)\nw0,1,2,3,4,5\n")
    (row,) = csv.DictReader(io.StringIO(layerkeep("predict", "desk", "t.csv", "--csv").out))
    names = ("note", "note (3)", "note (2)", "class (given) (given)", "class (given)")
    assert [row[name] for name in names] == list("12345")
    Path("t.jsonl").write_text('{"text": "w0", "tags": ["é", null], "score": NaN}', encoding="utf-8")
    (row,) = csv.DictReader(io.StringIO(layerkeep("predict", "desk", "t.jsonl", "--csv").out))
    assert (json.loads(row["tags"]), row["score"]) == (["é", None], "")


def test_an_export_holds_the_head_that_was_evaluated(layerkeep):
    assert layerkeep("export", "shop", "out").status == 0
    stored = Path("shop/versions/2/network/head.safetensors")
    assert Path("out/head.safetensors").read_bytes() == stored.read_bytes()


def test_predict_keeps_the_paths_of_a_table_of_images(layerkeep, checks):
    Path("t.csv").write_text("sku,image\nA1,checks/red/0.png\n")
    (row,) = csv.DictReader(io.StringIO(layerkeep("predict", "shop", "t.csv", "--csv").out))
    assert (row["class"], row["sku"], row["image"]) == ("red", "A1", "checks/red/0.png")


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_a_row_can_have_several_labels(document, form):
    rows = [{"text": sample("text", "black", number), "label": ["red", "urgent"]} for number in range(10)]
    lines = (
        [json.dumps(row) for row in rows]
        if form == "jsonl"
        else ["text,label", *(f"{row['text']},urgent | red|" for row in rows)]
    )
    Path(f"t.{form}").write_text("\n".join(lines))
    options = (f"t.{form}", *("--label-separator", "|") * (form == "csv"))
    learned = document("learn", "desk", *options)
    assert (learned["new_classes"], learned["known_classes"]) == (["urgent"], ["red"])
    assert document("evaluate", "desk", *options)["recall"] == {"red": 1, "urgent": 1}
    answers = lk.load_model("desk").predict(probes("text")[::4])
    assert [sorted(each) for each in answers] == [["red"], ["red", "urgent"]]


def test_a_narrow_terminal_breaks_no_name_in_the_middle_of_a_word(capsys, monkeypatch):
    monkeypatch.setattr(output.stdout, "width", 30)
    names = ["balance_not_updated_after_cheque_or_cash_deposit", "Granny Smith apples in a crate"]
    output.print_table(("class", "samples", "rival"), [(names[0], 12345, names[1])], names=["class", "rival"])
    assert {*" ".join(names).split(), "12345"} <= set(re.split(r"\s+", capsys.readouterr().out))
