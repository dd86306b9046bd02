"""No file in a folder of images is left out without a word."""

import re
from pathlib import Path

import pytest
from PIL import Image
from saved_data import inputs_of, pairs, png, write

from layerkeep import LayerkeepError, LayerkeepWarning
from layerkeep.data.readers.unlabelled import read_inputs

pytestmark = [pytest.mark.usefixtures("empty_folder"), pytest.mark.filterwarnings("error")]


def warns(text):
    return pytest.warns(LayerkeepWarning, match=re.escape(text).replace("/", r"[/\\]"))


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.JPE", "JPEG"), ("a.j2k", "JPEG2000"), ("a.mpo", "MPO"), ("a.tga", "TGA"), ("scan.001", "TIFF")]
    + [(name, "PNG") for name in ("download", "St. Bernard 3")],
)
def test_an_image_with_a_rare_ending_or_none_is_read(name, kind):
    write("d/cat/a.png", png(1))
    Path("d/dog").mkdir()
    Image.new("L", (8, 8), 128).save(f"d/dog/{name}", kind)
    assert pairs("d") == [(1, "cat"), (128, "dog")]
    assert inputs_of(read_inputs("d", "image")) == [1, 128]


def test_other_files_are_counted_by_folder_and_a_raw_photo_is_not_taken_for_its_thumbnail():
    write("d/cat/a.png", png(1))
    write("d/owl/cut-off", b"\0" * 20)
    for name in ("cat/a.NEF", "owl/a.dng"):
        Image.new("L", (8, 8)).save(f"d/{name}", "TIFF")
    message = "3 files (1 in d/cat, 2 in d/owl), such as d/cat/a.NEF"
    with warns(message):
        assert pairs("d") == [(1, "cat")]
    with warns(message):
        assert read_inputs("d", "image").count == 1


def test_a_phones_photo_is_refused():
    write("d/cat/a.HIF", b"\0")
    with pytest.raises(LayerkeepError, match=r"a\.HIF\. Convert it"):
        pairs("d")


@pytest.mark.parametrize(
    "name", [".NET/a.png", ".gitanes/a.png", ".trashcans/a.png", "cat/.old/a.png", "cat/.b.png"]
)
def test_a_hidden_image_is_named(name):
    write("d/cat/a.png", png(1))
    write(f"d/{name}", png(2))
    with warns(f"1 image, d/{name}, since"):
        assert pairs("d") == [(1, "cat")]


def test_clutter_and_notes_pass_in_silence_unless_they_are_all_that_a_folder_has():
    for name in ("a.png", "._a.png", ".ipynb_checkpoints/a.png", "Thumbs.db", "a.xml", "../README.md"):
        write(f"d/cat/{name}", png(1))
    assert pairs("d") == [(1, "cat")]
    write("d/spam/1.txt", "Buy now")
    with warns("1 file, d/spam/1.txt"):
        assert pairs("d") == [(1, "cat")]


@pytest.mark.parametrize(
    ("table", "source", "omitted"),
    [
        ("metadata.csv", "d", "2 images (1 in d/cat, 1 in d/dog)"),
        ("labels.csv", "d/labels.csv", "2 images (1 in d/cat, 1 in d/dog)"),
        ("march.csv", "d/march.csv", "1 image, d/cat/b.png"),
    ],
)
def test_images_that_a_table_omits_are_named(table, source, omitted):
    for shade, name in enumerate(("cat/a", "cat/b", "dog/a")):
        write(f"d/{name}.png", png(shade))
    write(f"d/{table}", "image,label\ncat/a.png,x\n")
    with warns(omitted):
        assert pairs(source) == [(0, "x")]
    write(f"d/{table}", "image,label\n./cat/a.png,x\ndog/../cat/b.png,x\ndog\\a.png,y\n")
    assert len(pairs(source)) == 3


def test_notes_beside_a_table_do_not_hide_what_it_omits():
    for name in ("cat/a", ".22 calibre/a"):
        write(f"d/{name}.png", png(1))
    write("d/labels.csv", "image,label\ncat/a.png,x\n")
    write("d/prices.csv", "year,euros\n2024,3\n")
    with warns("1 image, d/.22 calibre/a.png"):
        assert pairs("d/labels.csv") == [(1, "x")]


def test_images_outside_the_splits_are_named():
    for name in ("train/cat/a", "train/dog/a", "Test/cat/a", "new/cat/a", "a"):
        write(f"d/{name}.png", png(1))
    with warns("2 images (1 in d, 1 in d/new)"):
        assert len(pairs("d")) == 2


@pytest.mark.parametrize("name", ["2024-0{}", "train-{}"])
@pytest.mark.parametrize("ending", [".xlsx", ".json"])
def test_a_shard_in_another_format_is_named_and_a_tables_original_is_not(name, ending):
    write(f"d/{name.format(1)}.csv", "text,label\nhello,x\n")
    write(f"d/{name.format(1)}{ending}", "")
    assert pairs("d") == [("hello", "x")]
    write(f"d/{name.format(2)}{ending}", "")
    with pytest.raises(LayerkeepError, match=f"{name.format(2)}{ending} may belong"):
        pairs("d")


def test_the_paths_of_a_phones_photos_are_not_taken_for_texts():
    with pytest.raises(LayerkeepError, match=r"a\.HEIC\. Convert it"):
        pairs(write("t.csv", "input,label\na.HEIC,x\nb.HEIC,y\n"))


@pytest.mark.parametrize("first", ["Call,text,or write", "Bad font, text, label, all"])
def test_a_first_text_that_names_columns_is_no_header(first):
    assert inputs_of(read_inputs(write("t.txt", f"{first}\nHello, you\n"), "text")) == [first, "Hello, you"]


def test_splits_may_share_a_folder_of_images():
    for shade, split in enumerate(("train", "test")):
        write(f"d/photos/{split}.png", png(shade))
        write(f"d/{split}.csv", f"image,label\nphotos/{split}.png,x\n")
    assert pairs("d") == pairs("d/train.csv") == [(0, "x")]
