import csv
import gzip
import io
import json
import pickle
import re
import tracemalloc
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from saved_data import pairs, png, write

from layerkeep import LayerkeepError, LayerkeepWarning
from layerkeep.data.readers import table_files
from layerkeep.data.readers.columns import Columns
from layerkeep.data.readers.json_files import json_records
from layerkeep.data.readers.sources import read_examples
from layerkeep.data.readers.text_files import MAX_FIELD, MAX_LINE, lines_of
from layerkeep.data.readers.unlabelled import read_inputs

pytestmark = pytest.mark.usefixtures("empty_folder")

ROWS = [("Café, 5 €", "007"), ('„Spaß“; he said "no"', "NA"), ("two\nlines", "größe"), ("see a.jpg", "8")]


def table(rows=ROWS, header=("text", "label"), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return buffer.getvalue()


def json_lines(rows=ROWS):
    return "".join(
        json.dumps({"text": text, "label": label}, ensure_ascii=False) + "\n" for text, label in rows
    )


def class_label(names):
    features = {"label": {"_type": "ClassLabel", "names": names}}
    return {"huggingface": json.dumps({"info": {"features": features}})}


SAVED = {
    "clean.csv": table(),
    "mark.csv": table().encode("utf-8-sig"),
    "utf-16.csv": table().encode("utf-16"),
    "utf-16-unmarked.csv": table().encode("utf-16-be"),
    "windows-1252.csv": table().encode("cp1252"),
    "excel-unicode.txt": table(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons.csv": table(delimiter=";"),
    "separator-line.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "cr.csv": table().replace("\n", "\r"),
    "blank-rows.csv": "\n" + table([ROWS[0], (), ("", " "), *ROWS[1:]]) + "\n,\n",
    "title.csv": "Tickets, March\n\n" + table(),
    "padded-title.csv": "Text;\n;\n" + table(delimiter=";"),
    "CAPITALS.CSV": table(header=(" Text", "LABEL ")),
    "spaces.csv": table([(text, f" {label}\xa0") for text, label in ROWS]),
    "decomposed.csv": unicodedata.normalize("NFD", table()),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "index.csv": table([(n, *row, "") for n, row in enumerate(ROWS)], ("", "text", "label", "")),
    "other-names.csv": table([(y, 1, x) for x, y in ROWS], ("Category", "id", "Message")),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "packed.csv.gz": gzip.compress(table().encode("cp1252")),
    "clean.jsonl": json_lines(),
    "windows.jsonl": ("\n" + json_lines().replace("label", "Label", 1))
    .replace("\n", "\r\n")
    .encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(json_lines().encode("utf-8-sig")),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_table_reads_like_the_clean_one(name):
    assert pairs(write(name, SAVED[name])) == ROWS


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("accent", ["", "é", "Ã©", "猫"])
@pytest.mark.parametrize(
    "start",
    [
        "a",
        "ID3",
        "%PDF-",
        "\x1b[2J",
        "\x01\x02\x7f",
        "<meta charset=cp1252>",
        "<meta charset=utf-16>",
        "+AGE-",
    ],
)
def test_valid_utf_8_is_always_read_as_utf_8(start, accent, rows, tmp_path):
    text = start + "plain,x\n" * rows + accent
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert "".join(lines_of(tmp_path / "t.csv")) == text


@pytest.mark.parametrize(
    ("content", "shown"),
    [("été,a\n".encode() + b"caf\xc3,b\n", "Ã©tÃ©"), ("привет,a\n".encode("cp1251"), "ïðèâåò")],
)
def test_a_file_that_only_passes_for_windows_1252_is_refused_with_what_it_would_become(content, shown):
    with pytest.raises(LayerkeepError, match=f"t.csv is not valid UTF-8.* line 2 holds '{shown}"):
        pairs(write("t.csv", b"text,label\n" + content))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("text", ["é", "don’t", "¿qué?", "£5", "não há ação", "à l'été où ça"])
@pytest.mark.parametrize("plain_rows", [0, 300])
def test_a_single_accent_is_read_right_in_a_short_file_and_at_the_end_of_a_long_one(
    plain_rows, text, encoding
):
    rows = [("plain" * 200, "a")] * plain_rows + [(text, "b")]
    assert pairs(write("t.csv", table(rows).encode(encoding))) == rows


@pytest.mark.parametrize("name", ["t.parquet", "t.parquet.gz"])
def test_parquet_holds_text(name):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"Text": [x for x, _ in ROWS], "label": [y for _, y in ROWS]}), buffer)
    assert pairs(write(name, (gzip.compress if name.endswith("gz") else bytes)(buffer.getvalue()))) == ROWS


@pytest.mark.parametrize("texts", [['"Great" film', "fine"], ['"opens', 'closes"']])
def test_a_quote_in_an_unquoted_tsv_is_text(texts):
    name = write("t.tsv", "text\tlabel\n" + "".join(f"{text}\ta\n" for text in texts))
    assert pairs(name) == [(text, "a") for text in texts]


def test_a_sample_that_looks_like_a_header_stays_a_sample():
    name = write("t.csv", "Betreff;Team\nhello;question\nbye;praise\n")
    with pytest.raises(LayerkeepError, match=r"'Betreff', 'Team'.*--input-column"):
        read_examples(name)
    with pytest.warns(LayerkeepWarning, match="Took the column 'Betreff'"):
        assert pairs(name, label_column="team") == [("hello", "question"), ("bye", "praise")]


def test_a_row_is_numbered_as_a_spreadsheet_shows_it():
    examples = read_examples(write("t.csv", "Title\n\n" + table()))
    assert [examples.place(index) for index in (0, 3)] == ["t.csv, row 4", "t.csv, row 7"]


@pytest.mark.parametrize("source", ["parts", "parts/part-*.csv"])
def test_shards_are_one_table(source):
    write("parts/part-0.csv", table(ROWS[:3]))
    write("parts/part-1.csv", table(ROWS[3:], delimiter=";"))
    write("parts/._part-1.csv", b"\0")
    assert pairs(source) == ROWS
    assert re.fullmatch(r"parts.part-1\.csv, row 2", read_examples(source).place(3))


def test_a_folder_stands_for_its_training_table_and_is_otherwise_ambiguous():
    write("d/march.csv", table())
    write("d/test.csv", table())
    with pytest.raises(LayerkeepError, match="several tables"):
        read_examples("d")
    write("d/train.csv", table(ROWS[:2]))
    assert pairs("d") == ROWS[:2]


MISTAKES = [
    ("t.csv", "text,label\na,x\nb, c,y\n", "t.csv, row 3 has 3 fields"),
    ("t.csv", 'text,label\na,x\n"b,y\nc,z\n', "t.csv, row 3 has a stray or unclosed quote"),
    ("t.csv", "text,label\na,x\nb\n", "no label at t.csv, row 3"),
    ("t.csv", "text,label\n ,x\n", "no input at t.csv, row 2"),
    ("t.csv", "text,label\na,1\nb,0.5\n", "0.5 at t.csv, row 3 is no class"),
    ("t.csv", "text,label\n1.5,a\n2,b\n", "only numbers"),
    ("t.csv", "text,label\n2024-03-01,a\n", "only numbers or dates"),
    ("t.csv", "text,label\na,#N/A\n", "row 2 is the spreadsheet error #N/A"),
    ("t.csv", "text,team\na,b\n", "no labels"),
    ("t.csv", "text,topic,tag\na,b,c\n", "'topic', 'tag' in t.csv holds the labels"),
    ("t.csv", "text,label,Label\na,b,c\n", "'label', 'Label' in t.csv holds the labels"),
    ("t.csv", "fine,a\nbad,b\n", "give the data a header"),
    ("t.csv", "text,label\n", "no samples"),
    ("t.csv", "", "no samples"),
    ("t.csv", table().encode("utf-16")[:-1], "t.csv"),
    ("t.csv", f"text,label\n{'a' * (MAX_FIELD + 1)},x\n", "row 2 has a field of more than 1,000,000"),
    ("t.csv", "a" * (MAX_LINE + 1), "line 1 is longer than"),
    ("t.csv", f"text,label\na,{'x' * 1001}\n", "row 2 is longer than 1,000"),
    ("t.csv", "image,label\ngone.png,x\n", "no image at t.csv, row 2: gone.png"),
    ("t.csv", "image,label\nhttps://example.invalid/a.png,x\n", "row 2 gives a web address"),
    ("t.csv.gz", gzip.compress(table().encode())[:-9], "Could not read t.csv.gz"),
    ("t.jsonl", json_lines() + '{"text": "cut', "t.jsonl, row 5 is not valid JSON"),
    ("t.jsonl", json_lines() + "[1]", "row 5 is not a JSON object"),
    ("t.jsonl", json_lines() + '{"text": "a"}', "no label at t.jsonl, row 5"),
    ("t.jsonl", json_lines() + '{"body": "a"}', "no input at t.jsonl, row 5"),
    ("t.jsonl", json_lines([("a", ["x"]), ("b", ["x", "y"])]), "t.jsonl, row 1 has several values"),
    ("t.jsonl", json_lines([("a" * (MAX_FIELD + 1), "x")]), "row 1 has more than 1,000,000"),
    ("t.parquet", "PAR1 cut", "Could not read t.parquet"),
    ("t.xlsx", "PK", "Could not read t.xlsx as an Excel workbook"),
    ("t.ods", "PK", "Save it as .xlsx or CSV"),
]


@pytest.mark.parametrize(("name", "content", "message"), MISTAKES, ids=[case[2] for case in MISTAKES])
def test_a_bad_table_is_named(name, content, message):
    limit = csv.field_size_limit()
    with pytest.raises(LayerkeepError, match=re.escape(message)):
        pairs(write(name, content))
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("written", "listed", "names"),
    [
        ("0 2", None, ["0", "2"]),
        ("007 8", None, ["007", "8"]),
        ("1.0 0E+00", None, ["1", "0"]),
        ("-3 4006381333931", None, ["-3", "4006381333931"]),
        ("2 0", "\ufeffant\r\nbee\r\n cat \r\n\r\n", ["cat", "ant"]),
        ("-1 0", "-1\n0", ["-1", "0"]),
        ("1.0 0.0", "ant\nbee", ["bee", "ant"]),
        ("20 10", "10\n20", ["20", "10"]),
    ],
)
def test_numbers_as_labels(written, listed, names):
    if listed:
        write("classes.txt", listed)
    assert pairs(write("t.csv", table(zip("ab", written.split(), strict=True)))) == list(
        zip("ab", names, strict=True)
    )


@pytest.mark.parametrize(
    ("listed", "message"), [("a\nb", "2 at t.csv, row 3 has no name"), ("1\n2\n3", "may be")]
)
def test_a_list_of_classes_that_does_not_fit_stops_only_what_needs_names(listed, message):
    write("classes.txt", listed)
    examples = read_examples(write("t.csv", "text,label\na,1\nb,2\n"))
    assert examples.labels.tolist() == [1, 2]
    with pytest.raises(LayerkeepError, match=message):
        examples.named_labels()


def test_a_word_among_numbers_is_a_class_only_if_it_is_listed():
    name = write("t.csv", "text,label\na,0\nb,1\nc,other\n")
    with pytest.raises(LayerkeepError, match=r"'other' at t\.csv, row 4"):
        pairs(name)
    write("classes.txt", "0\n1\nother\n")
    assert pairs(name) == [("a", "0"), ("b", "1"), ("c", "other")]
    write("classes.txt", "ant\nbee\n")
    with pytest.raises(LayerkeepError, match=r"row 4 stands among numbers that classes\.txt names"):
        pairs(name)


def test_each_shard_names_its_classes_in_its_own_metadata():
    for shard, names in enumerate([["ant", "bee"], ["bee", "cat"]]):
        columns = {"image": [{"bytes": png(shard), "path": "gone.png"}], "label": [1]}
        pq.write_table(pa.table(columns, metadata=class_label(names)), f"train-{shard}.parquet")
    assert pairs(".") == [(0, "bee"), (1, "cat")]


def test_an_unlabelled_row_of_a_hub_table_is_named():
    pq.write_table(pa.table({"text": ["a", "b"], "label": [0, -1]}, metadata=class_label(["x"])), "t.parquet")
    with pytest.raises(LayerkeepError, match=r"-1 at t\.parquet, row 2 has no name"):
        pairs("t.parquet")


def test_image_paths_start_at_the_table():
    write("d/photos/a.png", png(1))
    write("d/photos/b.PNG", png(2))
    write("d/list.csv", "File Name,Class\nphotos/a.png,x\n photos\\b.PNG ,y\n")
    assert pairs("d/list.csv") == pairs("d") == [(1, "x"), (2, "y")]


def test_a_damaged_image_in_parquet_is_named_by_the_check():
    pq.write_table(pa.table({"img": [png(0), png(1)[:45]], "label": ["a", "b"]}), "t.parquet")
    examples = read_examples("t.parquet")
    with pytest.raises(LayerkeepError, match=r"image at t\.parquet, row 2"):
        list(map(examples.read, range(examples.count)))


def test_images_in_one_row_group_are_read_in_any_order_without_being_held():
    padding = np.random.default_rng(0).bytes(20_000)
    images = [png(index % 256) + padding for index in range(500)]
    columns = pa.table({"image": images, "label": [0] * 500})
    pq.write_table(columns, "t.parquet", use_dictionary=False, write_batch_size=8)
    held = pa.total_allocated_bytes()
    tracemalloc.start()
    examples = read_examples("t.parquet")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + pa.total_allocated_bytes() - held < sum(map(len, images)) / 3
    sent = pickle.loads(pickle.dumps(examples))  # as to a loader process
    del examples
    assert [sent.read(index).getpixel((0, 0))[0] for index in (499, 3, 300)] == [243, 3, 44]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "text,label\na,1\nb,1.000\n", "row 3 may be a decimal or thousands"),
        ("t.jsonl", '{"text": "a", "label": "x\\ud83d"}\n', "row 1 is not valid Unicode"),
    ],
)
def test_a_label_that_gives_no_sure_name_is_refused(name, content, message):
    write(name, content)
    with pytest.raises(LayerkeepError, match=message):
        pairs(name)


def test_several_input_columns_are_joined():
    name = write("t.csv", "body,label,subject\nIt is late,a,Card\nHello,b,\n")
    assert pairs(name, input_column=["subject", "body"]) == [("Card\nIt is late", "a"), ("Hello", "b")]
    with pytest.raises(LayerkeepError, match="Images cannot be joined"):
        pairs(write("t.csv", "image,note,label\na.png,x,a\n"), input_column=["image", "note"])


@pytest.mark.parametrize("form", ["repeated value", "categories", "long value", "gzip", "npz"])
def test_a_small_file_that_unpacks_past_the_limit_is_refused(form, monkeypatch):
    monkeypatch.setattr("layerkeep.data.readers.text_files.MAX_FILE_BYTES", 1 << 20)
    texts = ["a" * (2 << 20)] if form == "long value" else ["a" * 1000] * 2000
    options = {"compression": None, "use_dictionary": False} if form == "gzip" else {"compression": "zstd"}
    column = pa.array(texts).dictionary_encode() if form == "categories" else texts
    pq.write_table(pa.table({"text": column}), name := "t.parquet", **options)
    if form == "gzip":
        name = write("t.parquet.gz", gzip.compress(Path(name).read_bytes()))
    if form == "npz":
        np.savez_compressed(name := "t.npz", x=texts)
    with pytest.raises(LayerkeepError, match="GiB when unpacked"):
        read_examples(name)


LISTS = {
    "texts": lambda texts: pa.array([texts]),
    "long texts": lambda texts: pa.array([texts], pa.large_list(pa.large_string())),
    "messages": lambda texts: pa.array([[{"role": "user", "content": text, "turn": 1} for text in texts]]),
    "lists": lambda texts: pa.array([[[text] for text in texts]]),
    "map": lambda texts: pa.array([list(enumerate(texts))], pa.map_(pa.int32(), pa.string())),
    "fixed": lambda texts: pa.array([[text.encode() for text in texts]], pa.list_(pa.binary(1000))),
}


@pytest.mark.parametrize("form", LISTS)
def test_one_row_that_repeats_a_value_is_refused_before_it_is_unpacked(form, monkeypatch):
    monkeypatch.setattr("layerkeep.data.readers.text_files.MAX_FILE_BYTES", 1 << 20)
    few = pa.concat_arrays([LISTS[form](["a" * 1000] * 10)] * 3)
    pq.write_table(pa.table({"text": few}), "few.parquet", row_group_size=2)
    pq.write_table(pa.table({"text": LISTS[form](["a" * 1000] * 2000)}), "many.parquet")
    for name in ("few.parquet", write("few.parquet.gz", gzip.compress(Path("few.parquet").read_bytes()))):
        with table_files.open_shard(Path(name), Columns()) as table:
            assert [cells[0] for _, cells in table.rows([0])] == few.to_pylist()
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", lambda *_, **__: pytest.fail("it was unpacked"))
    with pytest.raises(LayerkeepError, match="GiB when unpacked"):
        read_examples("many.parquet")


@pytest.mark.parametrize("by_key", [False, True])
def test_a_wide_object_of_short_columns_makes_no_cell_that_it_lacks(by_key):
    document = {"text": ["a"] * 300} | {f"note {at}": [at] for at in range(300)}
    if by_key:
        document = {name: dict(enumerate(cells)) for name, cells in document.items()}
    rows = [row for _, row in json_records(Path(write("t.json", json.dumps(document))), Columns(), True)]
    assert len(rows) == 300 and sum(map(len, rows)) == 600 and rows[0]["note 299"] == 299


def test_the_names_of_a_wide_json_object_are_compared_in_linear_time(monkeypatch):
    compared = []
    monkeypatch.setattr(table_files, "column_key", lambda name: compared.append(name) or name)
    rows = [{"text": "a"} | {f"{row} {key}": key for key in range(300)} for row in range(2)]
    examples = read_inputs(write("t.json", json.dumps(rows)), "text", keep_others=True)
    assert examples.other_cells[1]["1 299"] == "299" and len(compared) == 601
