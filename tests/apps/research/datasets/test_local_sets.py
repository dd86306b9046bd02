import gzip

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_backbones import write_text5

from layerkeep import LayerkeepError
from layerkeep.apps.research.datasets.local_sets import PACS_DOMAINS, load_local
from layerkeep.apps.research.datasets.streams import build_stream
from layerkeep.data.encoders import ImageEncoder
from layerkeep.data.readers.image_files import open_image
from layerkeep.training.loop import Engine

CPU = torch.device("cpu")


def write_classes(folder, classes=("cat", "dog"), count=10, shade=0):
    for label, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        (folder / name / "._hidden.png").write_bytes(b"")
        for number in range(count):
            Image.new("RGB", (6, 4), (label, number, shade)).save(folder / name / f"{number}.PNG")


def stream_of(dataset, **changes):
    settings = {"kind": "domains", "scenario": "domain", "tasks": None, "validation": 0.25, "seed": 0}
    return build_stream(dataset, encode=ImageEncoder(2, (0,) * 3, (1 / 255,) * 3), **settings | changes)


def colours(samples):
    inputs, labels = samples.batch(torch.arange(len(samples)), CPU)
    return inputs[:, :, 0, 0].round().long(), labels


def test_pacs_folders_become_a_task_a_domain(tmp_path):
    for shade, domain in enumerate(PACS_DOMAINS):
        write_classes(tmp_path / "pacs" / domain, shade=shade)
    stream = stream_of(load_local("pacs", tmp_path))
    assert stream.head_sizes == [2] and len(stream.tasks) == 4
    for shade, task in enumerate(stream.tasks):
        assert (len(task.train), len(task.validation), len(task.test)) == (12, 4, 4)
        found, labels = colours(task.test)
        assert found.tolist() == [[label, number, shade] for label in (0, 1) for number in (0, 5)]
        assert labels.tolist() == [0, 0, 1, 1]


def test_imagenet_r_keeps_a_users_own_split(tmp_path):
    write_classes(tmp_path / "imagenet-r" / "train", count=3)
    write_classes(tmp_path / "imagenet-r" / "test", count=2)
    for given in (tmp_path, tmp_path / "imagenet-r"):
        dataset = load_local("imagenet-r", given)
        assert (dataset.classes, len(dataset.train.labels), len(dataset.test.labels)) == (2, 6, 4)
    write_classes(tmp_path / "imagenet-r" / "test", classes=["ant"])
    with pytest.raises(LayerkeepError, match="ant has images in only some"):
        load_local("imagenet-r", tmp_path)


def test_another_folder_of_folders_does_not_pass_for_imagenet_r(tmp_path):
    write_classes(tmp_path)
    with pytest.raises(LayerkeepError, match="Found no complete copy of imagenet-r"):
        load_local("imagenet-r", tmp_path)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_damaged_image_is_named_without_a_traceback(tmp_path, workers):
    write_classes(tmp_path / "imagenet-r")
    (tmp_path / "imagenet-r" / "dog" / "0.PNG").write_bytes(b"no image")
    (task,) = stream_of(load_local("imagenet-r", tmp_path), kind="split", tasks=1).tasks
    with pytest.raises(LayerkeepError, match=r"^Could not read the image at .*dog.0\.PNG"):
        list(Engine(CPU, 4, workers=workers).batches(task.test))


def test_rotated_and_16_bit_images_open_as_they_look(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (6, 4)).save(tmp_path / "rotated.jpg", exif=exif)
    Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert open_image(tmp_path / "rotated.jpg").size == (4, 6)
    assert open_image(tmp_path / "deep.png").getpixel((0, 0)) == (100, 100, 100)


def test_text_sets_have_their_own_classes_and_cannot_share_a_head(tmp_path):
    dataset = load_local("text5", write_text5(tmp_path))
    assert stream_of(dataset, scenario="task").head_sizes == [4, 5, 5, 10, 14]
    with pytest.raises(LayerkeepError, match="cannot share one head"):
        stream_of(dataset)


def test_the_authors_layout_of_a_text_set_reads_too(tmp_path):
    folder = write_text5(tmp_path) / "text5" / "yelp"
    (folder / "train.csv").unlink()
    (folder / "train.csv.gz").write_bytes(gzip.compress(b'"5","A title","two\nlines"\r\n\r\n"1","",","\r\n'))
    train = load_local("text5", tmp_path).train
    assert list(train.inputs[16:18]) == ["A title two\nlines", " ,"]
    assert train.labels[16:18].tolist() == [4 + 4, 4 + 0]


@pytest.mark.parametrize("content", ["Label;Text\n2.0;a, b\n", '"text"\t"label"\r\na, b\t2\r\n'])
def test_a_text_set_saved_by_a_spreadsheet_reads_the_same(tmp_path, content):
    (write_text5(tmp_path) / "text5" / "ag_news" / "train.csv").write_bytes(content.encode("utf-8-sig"))
    train = load_local("text5", tmp_path).train
    assert (train.inputs[0], train.labels[0]) == ("a, b", 2)


@pytest.mark.parametrize("row", ["fine,5", "fine,good", "fine,1,more"])
def test_a_bad_row_of_text_is_named(tmp_path, row):
    (write_text5(tmp_path) / "text5" / "yelp" / "test.csv").write_text(f"text,label\nfine,0\n{row}\n")
    with pytest.raises(LayerkeepError, match=r"line 3 of yelp/test\.csv"):
        load_local("text5", tmp_path)


def test_without_a_folder_the_error_says_what_to_give(monkeypatch):
    monkeypatch.delenv("LAYERKEEP_DATA", raising=False)
    with pytest.raises(LayerkeepError, match=r"does not download pacs.*--data-dir"):
        load_local("pacs")


def test_the_real_sets_load(shared_data):
    pacs, text = load_local("pacs", shared_data), load_local("text5", shared_data)
    assert (pacs.classes, pacs.train.domains.bincount().tolist()) == (7, [350] * 4)
    assert text.test.labels.unique().tolist() == list(range(38))
