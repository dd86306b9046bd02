"""Workbooks, JSON documents, and files whose header is in doubt."""

import datetime
import json
import re
import zipfile

import openpyxl
import pytest
from saved_data import inputs_of, pairs, png, write

from layerkeep import LayerkeepError, LayerkeepWarning
from layerkeep.data.readers import workbooks
from layerkeep.data.readers.text_files import MAX_FIELD
from layerkeep.data.readers.unlabelled import read_inputs

pytestmark = [pytest.mark.usefixtures("empty_folder"), pytest.mark.filterwarnings("error")]

HEADER, ROWS = ("text", "label"), [("Café, 5 €", "007"), ("two\nlines", "NA")]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
COLUMNS = {name: [record[name] for record in RECORDS] for name in HEADER}


def workbook(name="t.xlsx", change=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    if change:
        change(book)
    book.save(name)
    return name


def texts(name, content):
    return inputs_of(read_inputs(write(name, content), "text"))


@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *ROWS],
        [["Tickets"], [], [None, *HEADER], [None, *ROWS[0]], [], [None, *ROWS[1]]],
        [HEADER, [*ROWS[0], None, "a note"], ["two_x000D_\nlines", "NA"], [None, None, "checked"]],
    ],
)
def test_a_sheet_reads_like_the_clean_table(rows):
    assert pairs(workbook(empty=[], data=rows)) == ROWS
    assert inputs_of(read_inputs("t.xlsx", "text")) == COLUMNS["text"]


def test_cells_are_read_as_they_are_shown():
    def pad(book):
        book["data"]["B2"].number_format = "000"

    cells = [7, 2.0, True, datetime.datetime(2024, 3, 1)]
    name = workbook(change=pad, data=[HEADER, *(("a", cell) for cell in cells)])
    assert [label for _, label in pairs(name)] == ["007", "2", "true", "2024-03-01"]


def test_formulas_without_saved_values_are_named():
    name = workbook(data=[HEADER, *ROWS, ["=A2", "=B2"], ["=A3", "=B3"]])
    with pytest.raises(LayerkeepError, match=r"data!A4 of t\.xlsx was saved without its value"):
        pairs(name)
    assert pairs(workbook(data=[[*HEADER, "length"], *([*row, "=LEN(A2)"] for row in ROWS)])) == ROWS


def test_formulas_with_saved_values_are_read_without_a_warning():
    script = workbook("script.xlsx", data=[HEADER, *ROWS, ["=A2", "=1+1"], ["=C1", "=C2"]])
    results = {"A2": ' t="str"><f>A2</f><v>again</v>', "1+1": "><f>1+1</f><v>2</v>"}
    results |= {empty: f' t="str"><f>{empty}</f><v></v>' for empty in ("C1", "C2")}
    with zipfile.ZipFile(script) as source, zipfile.ZipFile("t.xlsx", "w") as saved:
        for member in source.namelist():
            xml = re.sub(
                "><f>(.+?)</f>(<v ?/>|<v></v>)", lambda cell: results[cell[1]], source.read(member).decode()
            )
            saved.writestr(member, xml)
    assert pairs("t.xlsx") == [*ROWS, ("again", "2")]


def test_of_several_sheets_the_one_with_the_columns_is_read():
    def hide(book):
        book["may"].sheet_state = "hidden"

    with pytest.warns(LayerkeepWarning, match="sheet 'data' .* left out 'about'"):
        assert pairs(workbook(about=[["From the shop"]], data=[HEADER, *ROWS])) == ROWS
    months = {"june": [HEADER, *ROWS], "may": [HEADER, ROWS[0]]}
    with pytest.raises(LayerkeepError, match="sheets 'june', 'may'"):
        pairs(workbook(**months))
    assert pairs(workbook(change=hide, **months)) == ROWS


def test_a_workbook_in_a_folder_lists_images_or_is_someones_notes():
    write("d/a/1.png", png(1))
    write("d/b/2.png", png(2))
    workbook("d/costs.xlsx", costs=[["who", "sum"], ["me", 3]])
    assert pairs("d") == [(1, "a"), (2, "b")]
    workbook("d/labels.xlsx", data=[["File", "Class"], ["a/1.png", "cat"], ["b/2.png", "dog"]])
    assert pairs("d") == [(1, "cat"), (2, "dog")]


@pytest.mark.parametrize(
    ("cell", "message"), [("#N/A", "spreadsheet error"), (None, "no label at t.xlsx, row 3")]
)
def test_a_bad_cell_is_named(cell, message):
    with pytest.raises(LayerkeepError, match=message):
        pairs(workbook(data=[HEADER, ROWS[0], ["b", cell]]))


@pytest.mark.parametrize(("limit", "message"), [("MAX_CELLS", "cells"), ("MAX_UNPACKED_BYTES", "unpacked")])
def test_a_workbook_has_limits(limit, message, monkeypatch):
    monkeypatch.setattr(workbooks, limit, 5)
    with pytest.raises(LayerkeepError, match=message):
        pairs(workbook(data=[HEADER, *ROWS]))


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        RECORDS,
        [HEADER, *ROWS],
        {"version": 1, "data": RECORDS},
        {"columns": HEADER, "index": [0, 1], "data": ROWS},
        COLUMNS,
        {name: dict(enumerate(cells)) for name, cells in COLUMNS.items()},
        dict(enumerate(RECORDS)),
    ],
)
def test_a_json_document_reads_like_the_clean_table(document, indent):
    assert pairs(write("t.json", json.dumps(document, indent=indent))) == ROWS


def test_an_array_may_have_any_ending_layout_and_length():
    assert pairs(write("t.jsonl", "[" + "\n,".join(map(json.dumps, RECORDS)) + "]")) == ROWS
    assert len(texts("t.json", json.dumps(["a" * MAX_FIELD] * 11))) == 11


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"text": "a"},\n]', "line 3 is not valid JSON"),
        ('[{"text": "a"}, 3]', "row 2 is not a JSON object"),
        ("[]", "no samples"),
        ("[" * 100_000, "too deep"),
        (json.dumps({"train": RECORDS, "test": RECORDS}), "tables 'train', 'test'"),
    ],
    ids=["comma", "number", "empty", "deep", "two"],
)
def test_a_bad_document_is_named(content, message):
    with pytest.raises(LayerkeepError, match=message):
        pairs(write("t.json", content))


@pytest.mark.parametrize("sample", ["Text", "image", "please, text, me"])
@pytest.mark.parametrize("header", ["text", "message"])
def test_a_sample_never_displaces_the_header_of_one_column(header, sample):
    assert texts("t.csv", f"{header}\nfirst\n{sample}\nlast\n") == ["first", sample, "last"]


@pytest.mark.parametrize("name", ["t.csv", "t.tsv"])
def test_rows_above_what_may_be_a_header_are_not_dropped_in_silence(name):
    with pytest.raises(LayerkeepError, match=r"whether row 3 of .* is the header, and row 1"):
        texts(name, "Subject\nfirst\nText\nlast\n")
    with pytest.warns(LayerkeepWarning, match="Took row 3 .* for a title"):
        assert texts(name, "Tickets\n\nText\nlast\n") == ["last"]
    assert texts(name, "# Exported in March\nText\nlast\n") == ["last"]
    for content in ("a,x\ntext,label\nb,y\n", "a,y\n\ntext,label\nb,y\n"):
        with pytest.raises(LayerkeepError, match="a title or a sample"):
            pairs(write(name, content))


@pytest.mark.parametrize(
    "lines",
    [
        ["Call, text, or write", "red, green, blue"],
        ["No sound; text; image", "fine"],
        ["call,text,write", "fine"],
        ["image", "text", "path"],
        ["fine", "a\ttext", "good"],
        ["Text"],
    ],
)
def test_lines_that_mention_a_column_stay_lines(lines):
    assert texts("t.txt", "\n".join(lines)) == lines


def test_a_text_file_with_a_header_is_a_table():
    assert texts("t.txt", "id,text\n1,a\n") == texts("t.txt", "March\nid\ttext\n1\ta\n") == ["a"]
    with pytest.warns(LayerkeepWarning, match="'Text', for a header"):
        assert texts("t.txt", "Text\na\n") == ["a"]
