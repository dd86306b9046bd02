import base64
import csv
import json
from html.parser import HTMLParser

import pytest
from tiny_sweeps import plan_of, summary_of

import layerkeep as lk
from layerkeep.apps.research.sweeps.jobs import Record
from layerkeep.apps.research.sweeps.points import spread
from layerkeep.reports.page import Chapter, Column, Page, Table
from layerkeep.reports.sweep_page import sweep_page
from layerkeep.reports.sweep_plots import curve_keys, plot_curves
from layerkeep.reports.writing import write_report

NASTY = '=<script>alert("1")</script> $\\frac{$ 50% a_b & ../漢\x1b'
ALPHAS = 'protection.schedule = { name = "geometric", alpha = [1, 2] }\n'


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def page_with(*tables):
    return Page("run", "title", ["verdict"], [], [Chapter("", list(tables))])


def small_table(title):
    return Table(title, [Column("a")], [["b"]])


def test_a_sweeps_page_is_whole_in_order_and_harmless(tmp_path):
    name = json.dumps(NASTY, ensure_ascii=False)
    arms = f"[sweep.cases.{name}]\n[sweep.arms.base]\n[sweep.arms.{name}]\nprotection.strength = [1, 2, 3]\n"

    def figures(recipe):
        is_broken = recipe.protection and recipe.protection.strength == 3
        return Record(status="failed", message=NASTY) if is_broken else (0.5, 0.4, 0.1)

    summary = summary_of(plan_of(tmp_path, arms + ALPHAS), figures)
    html, *files = write_report(sweep_page(summary), tmp_path / "out")
    page = Parsed(html)
    text = "".join(page.texts)
    assert (
        not page.tags & {"script", "link"} and NASTY.replace("\x1b", "\\x1b") in text and "\x1b" not in text
    )
    order = ["untested", "Comparison", "Accuracy matrix", "Curves over strength", "Curves over α"]
    places = [text.index(heading) for heading in [*order, "New accuracy against forgetting"]]
    assert places == sorted(places)
    pictures = [file.read_bytes() for file in files if file.suffix == ".png"]
    assert page.links == ["data:image/png;base64," + base64.b64encode(each).decode() for each in pictures]
    assert [file.read_bytes()[:4] for file in files if file.suffix == ".pdf"] == [b"%PDF"] * len(pictures)
    assert {file.parent for file in files} == {tmp_path / "out" / "report"}
    with (tmp_path / "out" / "report" / "all-runs.csv").open(encoding="utf-8") as file:
        failed = [row for row in csv.DictReader(file) if row["status"] == "failed"]
    assert len(failed) == 2 and failed[0]["message"].startswith("'=<script>")


def test_a_sweep_with_no_finished_run_has_a_page(tmp_path):
    html, *_ = write_report(sweep_page(summary_of(plan_of(tmp_path), lambda _: None)), tmp_path / "out")
    assert "6 runs yet to train" in html.read_text(encoding="utf-8")


def test_curves_show_test_data_and_choose_on_validation_data(tmp_path):
    grids = "".join(
        f'[[sweep.arms.a]]\nprotection.schedule = {{ name = "geometric", alpha = {alpha} }}\n'
        f"protection.strength = [{alpha}, {alpha}0]\n"
        for alpha in (1, 2)
    )
    figures = {1: (0.9, 0.1), 10: (0.5, 0.2), 2: (0.5, 0.4), 20: (0.8, 0.3)}
    (case,) = summary_of(plan_of(tmp_path, grids), lambda recipe: figures[recipe.protection.strength]).cases

    def curves(key):
        axes = plot_curves(case, key, "average_accuracy").axes[0]
        return [bars[0].get_xydata().round().tolist() for bars in axes.containers]

    alpha, strength = curve_keys(case, "average_accuracy")
    assert curves(strength) == [[[1, 10], [10, 20]], [[2, 40], [20, 30]]]
    assert curves(alpha) == [[[1, 10], [2, 30]]]


def test_a_table_as_csv_and_latex():
    columns = [Column("α_1"), Column("x (%)", "spread"), Column("d", "points"), Column("i", "interval")]
    table = Table(
        "", columns, [["[a] & \\b", spread([0.5, 0.7]), -0.0123, (-0.0001, 0.02)], ["=1", None, 0, None]]
    )
    assert table.csv().splitlines() == [
        "α_1,x (%) mean,x (%) std,d,i low,i high",
        "[a] & \\b,60.0000,14.1421,-1.2300,-0.0100,2.0000",
        "'=1,,,0.0000,,",
    ]
    assert table.latex().splitlines()[:5] == [
        r"\begin{tabular}{lrrr}",
        r"\toprule",
        r"$\alpha$\_1 & x (\%) & d & i \\",
        r"\midrule",
        r"{[}a{]} \& \textbackslash{}b & 60.0 $\pm$ 14.1 & $-$1.2 & +0.0 to +2.0 \\",
    ]


def test_a_new_report_replaces_the_old_and_keeps_the_users_files(tmp_path):
    write_report(page_with(small_table("old")), tmp_path)
    (tmp_path / "report" / "notes.csv").write_text("mine")
    write_report(page_with(small_table("new"), small_table("New")), tmp_path)
    names = {path.name for path in (tmp_path / "report").glob("*.csv")}
    assert names == {"new.csv", "new-2.csv", "notes.csv"}


@pytest.mark.parametrize("name", ["report.html", "report/new.csv"])
def test_a_file_of_the_users_is_never_overwritten(tmp_path, name):
    (tmp_path / "report").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(lk.LayerkeepError, match="would be lost"):
        write_report(page_with(small_table("new")), tmp_path)
    assert (tmp_path / name).read_text() == "mine"
