import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from saved_data import inputs_of, pairs, png, write

from layerkeep import LayerkeepError, LayerkeepWarning
from layerkeep.data.readers.columns import Columns
from layerkeep.data.readers.sources import read_examples, read_test_split
from layerkeep.data.readers.unlabelled import read_inputs

pytestmark = pytest.mark.usefixtures("empty_folder")

PIXELS = np.arange(2, dtype=np.uint8).reshape(2, 1, 1, 1).repeat(5, 1).repeat(6, 2).repeat(3, 3)


def write_images(*names):
    for shade, name in enumerate(names):
        write(name, png(shade))


def test_stray_files_and_spellings_change_nothing():
    write_images("d/007/a.PNG", "d/NA /deep/b.Jpeg", "d/cafe\u0301/c.png")
    for stray in (".DS_Store", "007/._a.PNG", "007/Thumbs.db", "__MACOSX/007/a.png", "empty/a.txt"):
        write(f"d/{stray}", b"\0")
    write("d/notes.csv", "who,when\nme,March\n")
    assert pairs("d") == [(0, "007"), (1, "NA"), (2, "caf\xe9")]
    assert read_examples("d").place(0) == str(Path("d/007/a.PNG"))


def test_linked_folders_are_followed_once():
    write_images("d/cat/a.png", "elsewhere/b.png")
    Path("d/dog").symlink_to("../elsewhere")
    Path("d/cat/up").symlink_to("..")
    assert pairs("d") == [(0, "cat"), (1, "dog")]


def test_a_train_is_a_class_among_classes_and_a_split_among_splits():
    write_images("d/bus/a.png", "d/train/a.png", "s/Train/cat/a.png", "s/test/cat/a.png", "one/train/a.png")
    assert pairs("d") == [(0, "bus"), (1, "train")]
    assert read_test_split("d", Columns()) is None
    assert pairs("s") == [(2, "cat")]
    assert inputs_of(read_test_split("s", Columns())) == [3]
    assert pairs("one") == [(4, "train")]


def test_an_image_outside_the_classes_brings_a_warning():
    write_images("d/cat/a.png", "d/logo.png")
    with pytest.warns(LayerkeepWarning, match=r"logo\.png"):
        assert pairs("d") == [(0, "cat")]


def test_a_table_beside_class_folders():
    write_images("d/a/1.png", "d/b/2.png")
    write("d/metadata.csv", "file_name\na/1.png\n")
    assert pairs("d") == [(0, "a"), (1, "b")]
    write("d/metadata.csv", "file_name,label\na/1.png,cat\nb/2.png,dog\n")
    assert pairs("d") == [(0, "cat"), (1, "dog")]
    write("d/metadata.csv", "file_name,label\na/1.png,cat,dog\n")
    with pytest.raises(LayerkeepError, match="row 2 has 3 fields"):
        pairs("d")
    Path("d/metadata.csv").rename("d/predictions.csv")
    with pytest.raises(LayerkeepError, match="from its subfolders or from a table"):
        pairs("d")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.png"], "have no classes"),
        (["train/a.png", "test/b.png"], "look like splits"),
        (["train/cat/a.png", "more/b.png"], "a split or a class"),
        (["cat/a.png", "cat/b.HEIC"], r"b\.HEIC\. Convert it"),
        (["cat/a.txt"], "Found no data"),
        (["d/cat/a.png", "d/dog/b.png"], "is one class or holds the classes"),
        (["test/cat/a.png"], "is one class or holds the classes"),
    ],
)
def test_an_unclear_folder_is_refused(files, message):
    write_images(*(f"d/{file}" for file in files))
    with pytest.raises(LayerkeepError, match=message):
        read_examples("d")


def test_class_folders_that_repeat_their_subfolders_are_refused():
    write_images(*(f"d/{month}/{name}/a.png" for month in ("june", "may") for name in ("cat", "dog")))
    with pytest.raises(LayerkeepError, match=r"whether june, may .*cat, dog"):
        pairs("d")


def test_a_built_in_name_that_hides_a_folder_brings_a_warning():
    write_images("digits/one/a.png")
    with pytest.warns(LayerkeepWarning, match=r"\./digits"):
        assert read_examples("digits").classes == 10
    assert pairs("./digits") == [(0, "one")]


@pytest.mark.parametrize(
    "pixels",
    [PIXELS, PIXELS[..., 0], PIXELS[..., :1], PIXELS.transpose(0, 3, 1, 2), np.asfortranarray(PIXELS)],
)
def test_arrays_of_bytes_are_images(pixels):
    np.savez_compressed("d.npz", X=pixels, Labels=np.array([b"NA", b" 007"]))
    assert pairs("d.npz") == [(0, "NA"), (1, "007")]
    assert read_examples("d.npz").read(1).size == (6, 5)


def test_arrays_with_splits_or_texts():
    np.savez("d.npz", x_train=["a", "b"], y_train=[[1], [0]], x_test=["c"], y_test=[[1]])
    assert pairs("d.npz") == [("a", "1"), ("b", "0")]
    assert inputs_of(read_test_split("d.npz", Columns())) == ["c"]
    assert pairs("d.npz", input_column="x_test", label_column="y_test") == [("c", "1")]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": PIXELS, "y": [0]}, "2 inputs and labels of the shape"),
        ({"x": PIXELS, "y": np.eye(2)}, "row 1 has several values"),
        ({"x": PIXELS, "y": [0, np.nan]}, r"no label at d\.npz, row 2"),
    ],
)
def test_bad_arrays_are_named(arrays, message):
    np.savez("d.npz", **arrays)
    with pytest.raises(LayerkeepError, match=message):
        pairs("d.npz")


def test_only_a_name_that_cannot_be_a_path_goes_to_the_hub(monkeypatch):
    def builder(name, config, cache_dir=None):
        raise ConnectionError("offline")

    datasets = SimpleNamespace(
        load_dataset_builder=builder, config=SimpleNamespace(HF_DATASETS_CACHE="cache")
    )
    monkeypatch.setitem(sys.modules, "datasets", datasets)
    with pytest.raises(LayerkeepError, match=r"no file or folder 'owner/pets'.*Hub \(offline\)"):
        read_examples("owner/pets")
    Path("data").mkdir()
    for mistyped in ("data/januray", "dta/march.csv", "nowhere"):
        with pytest.raises(LayerkeepError, match=f"no file or folder '{mistyped}'. Give"):
            read_examples(mistyped)


@pytest.mark.parametrize(
    ("source", "kind", "expected"),
    [
        ("d/a.png", "image", [0]),
        ("d", "image", [0, 1]),
        ("both.csv", "image", [1]),
        ("both.csv", "text", ["hello"]),
        ("one.csv", "text", ["a, b", "c"]),
        ("lines.txt", "text", ["a, b", "c"]),
        ("excel.txt", "text", ["a"]),
        ("d.npz", "image", [0, 1]),
    ],
)
def test_inputs_need_no_labels(source, kind, expected):
    write_images("d/a.png", "d/deep/er/b.png")
    write("both.csv", "image,text,label\nd/deep/er/b.png,hello,\n")
    write("one.csv", 'Text\n"a, b"\nc\n')
    write("lines.txt", "a, b\n\nc\n")
    write("excel.txt", "id\ttext\r\n1\ta\r\n".encode("utf-16"))
    np.savez("d.npz", PIXELS)
    assert inputs_of(read_inputs(source, kind)) == expected


@pytest.mark.parametrize(
    "text",
    ["refund", "and/or", "digits", "shop.com", "~ok", "I cannot open the file a.csv", "long " * 99 + "one"],
)
def test_a_text_stands_for_itself(text):
    assert inputs_of(read_inputs(text, "text")) == [text]


@pytest.mark.parametrize(
    "name", ["tikets.csv", "new tickets.CSV", "tickets.cvs", "./march", "march/", "d/gone"]
)
def test_a_mistyped_name_is_no_text(name):
    Path("d").mkdir()
    with pytest.raises(LayerkeepError, match="no file or folder"):
        read_inputs(name, "text")


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        ("t.csv", "image", "takes images, and t.csv holds texts"),
        ("d/a.png", "text", "takes texts"),
        ("d", "text", "takes texts"),
        (" ", "text", "empty"),
    ],
)
def test_inputs_of_another_kind_are_refused(source, kind, message):
    write("t.csv", "text\nhello\n")
    write_images("d/a.png")
    with pytest.raises(LayerkeepError, match=message):
        read_inputs(source, kind)
