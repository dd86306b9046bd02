import dataclasses
import gzip
import hashlib
import io
import socket
import struct
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pyarrow
import pytest
import torch
from PIL import Image
from pyarrow import parquet

from layerkeep import LayerkeepError
from layerkeep.data.datasets import catalog
from layerkeep.data.datasets.catalog import load_dataset

RANDOM = np.random.default_rng(0)
MNIST_PIXELS = RANDOM.integers(256, size=(30, 28, 28), dtype=np.uint8)
MNIST_LABELS = np.arange(30, dtype=np.uint8) % 10
CIFAR_PIXELS = RANDOM.integers(256, size=(200, 32, 32, 3), dtype=np.uint8)
CIFAR_LABELS = np.arange(200) % 100


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERKEEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("LAYERKEEP_DATA", raising=False)
    # No test may reach the real sources.
    for name in catalog.PIXEL_SETS:
        change_source(monkeypatch, name, md5_by_url={})
    return tmp_path / "cache"


def change_source(monkeypatch, name, **changes):
    monkeypatch.setitem(catalog.PIXEL_SETS, name, dataclasses.replace(catalog.PIXEL_SETS[name], **changes))


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def write_mnist(folder, zipped=True, pixels=MNIST_PIXELS):
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in (("train", slice(20)), ("t10k", slice(20, 30))):
        for kind, array in (("images-idx3", pixels), ("labels-idx1", MNIST_LABELS)):
            content = idx(array[rows])
            path = folder / f"{split}-{kind}-ubyte{'.gz' * zipped}"
            path.write_bytes(gzip.compress(content) if zipped else content)
    return folder


def write_cifar_archive(folder):
    with tarfile.open(folder / "cifar-100-binary.tar.gz", "w:gz") as archive:
        for split, rows in (("train", range(100)), ("test", range(100, 200))):
            content = b"".join(
                bytes([0, CIFAR_LABELS[row]])
                + b"".join(CIFAR_PIXELS[row, ..., c].tobytes() for c in range(3))
                for row in rows
            )
            member = tarfile.TarInfo(f"cifar-100-binary/{split}.bin")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_cifar_parquet(folder, label_column="fine_label"):
    for name, rows in (("train-0", range(60)), ("train-1", range(60, 100)), ("test", range(100, 200))):
        images = []
        for row in rows:
            Image.fromarray(CIFAR_PIXELS[row]).save(encoded := io.BytesIO(), "PNG")
            images.append({"bytes": encoded.getvalue(), "path": None})
        table = pyarrow.table({"img": images, label_column: CIFAR_LABELS[rows]})
        parquet.write_table(table, folder / f"{name}.parquet")


def assert_holds(dataset, pixels, labels):
    loaded = torch.cat([dataset.train.inputs, dataset.test.inputs])
    np.testing.assert_array_equal(loaded.squeeze(-1), pixels)
    np.testing.assert_array_equal(torch.cat([dataset.train.labels, dataset.test.labels]), labels)


@pytest.mark.parametrize("zipped", [True, False])
def test_mnist_loads_from_its_folder_or_the_one_above(tmp_path, zipped):
    write_mnist(tmp_path / "mnist", zipped)
    for folder in (tmp_path, tmp_path / "mnist"):
        assert_holds(load_dataset("mnist", folder), MNIST_PIXELS, MNIST_LABELS)


@pytest.mark.parametrize("write", [write_cifar_archive, write_cifar_parquet])
def test_both_forms_of_cifar_give_the_same_images(tmp_path, write):
    write(tmp_path)
    assert_holds(load_dataset("cifar100", tmp_path), CIFAR_PIXELS, CIFAR_LABELS)


def test_a_given_folder_wins_over_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERKEEP_DATA", str(write_mnist(tmp_path / "a")))
    other = write_mnist(tmp_path / "b", pixels=255 - MNIST_PIXELS)
    assert_holds(load_dataset("mnist"), MNIST_PIXELS, MNIST_LABELS)
    assert_holds(load_dataset("mnist", other), 255 - MNIST_PIXELS, MNIST_LABELS)


def test_an_incomplete_folder_says_what_it_needs(tmp_path):
    (write_mnist(tmp_path) / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(LayerkeepError, match=r"no complete copy.*t10k-labels.*--data-dir"):
        load_dataset("mnist", tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<html>", "Not a gzipped file"),
        (gzip.compress(idx(MNIST_LABELS[:20]))[:-12], "ended before"),
        (gzip.compress(b""), "not an idx file"),
        (gzip.compress(idx(MNIST_LABELS[:19])), "20 images and 19 labels"),
        (gzip.compress(idx(MNIST_LABELS[:20] + 1)), "from 0 to 9"),
    ],
    ids=["not gzip", "truncated", "empty", "too few", "out of range"],
)
def test_damaged_labels_are_refused(tmp_path, content, cause):
    (write_mnist(tmp_path) / "train-labels-idx1-ubyte.gz").write_bytes(content)
    with pytest.raises(LayerkeepError, match=cause):
        load_dataset("mnist", tmp_path)


def test_parquet_with_other_columns_names_them(tmp_path):
    write_cifar_parquet(tmp_path, label_column="target")
    with pytest.raises(LayerkeepError, match=r"img, target.*fine_label"):
        load_dataset("cifar100", tmp_path)


def test_a_second_load_decodes_nothing(tmp_path, monkeypatch):
    load_dataset("mnist", write_mnist(tmp_path))
    change_source(monkeypatch, "mnist", decode=lambda *_: pytest.fail("decoded again"))
    assert_holds(load_dataset("mnist", tmp_path), MNIST_PIXELS, MNIST_LABELS)


def test_changed_files_are_decoded_again(tmp_path):
    load_dataset("mnist", write_mnist(tmp_path))
    write_mnist(tmp_path, pixels=MNIST_PIXELS // 2)
    assert_holds(load_dataset("mnist", tmp_path), MNIST_PIXELS // 2, MNIST_LABELS)


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:-50] + bytes(50)])
def test_a_damaged_cache_is_not_trusted(tmp_path, cache, damage):
    load_dataset("mnist", write_mnist(tmp_path))
    (decoded,) = (cache / "decoded").iterdir()
    decoded.write_bytes(damage(decoded.read_bytes()))
    assert_holds(load_dataset("mnist", tmp_path), MNIST_PIXELS, MNIST_LABELS)


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, cache):
    cache.write_text("a file in the folder's place")
    assert_holds(load_dataset("mnist", write_mnist(tmp_path)), MNIST_PIXELS, MNIST_LABELS)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder of MNIST files, served on the loopback interface in place of the public source."""
    folder = write_mnist(tmp_path / "mirror")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        files = {
            f"{address}/{path.name}": hashlib.md5(path.read_bytes()).hexdigest() for path in folder.iterdir()
        }
        change_source(monkeypatch, "mnist", md5_by_url=files)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder
        server.shutdown()


def test_a_download_happens_once(mirror):
    assert_holds(load_dataset("mnist"), MNIST_PIXELS, MNIST_LABELS)
    for path in mirror.iterdir():
        path.unlink()
    assert_holds(load_dataset("mnist"), MNIST_PIXELS, MNIST_LABELS)


def test_a_corrupt_download_is_dropped_and_the_next_try_succeeds(mirror, cache):
    path = mirror / "train-images-idx3-ubyte.gz"
    content = path.read_bytes()
    path.write_bytes(content[:-1])
    with pytest.raises(LayerkeepError, match="MD5"):
        load_dataset("mnist")
    assert not [left for left in (cache / "downloads" / "mnist").iterdir() if path.name in left.name]
    path.write_bytes(content)
    assert_holds(load_dataset("mnist"), MNIST_PIXELS, MNIST_LABELS)


def test_without_a_network_the_error_says_how_to_give_a_folder(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}/file.gz"
        change_source(monkeypatch, "mnist", md5_by_url={url: ""})
        with pytest.raises(LayerkeepError, match=r"Could not download mnist.*DIR/mnist.*--data-dir"):
            load_dataset("mnist")


def test_the_shipped_digits_are_scikit_learns_in_their_order():
    images, labels = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    held_out = np.sort(np.concatenate([np.flatnonzero(labels == digit)[::4] for digit in range(10)]))
    order = np.concatenate([np.setdiff1d(np.arange(1797), held_out), held_out])
    assert_holds(load_dataset("digits"), images[order].reshape(-1, 8, 8), labels[order])


def test_digits_hold_out_a_quarter_of_each_class():
    digits = load_dataset("digits")
    train, test = digits.train.labels.bincount(), digits.test.labels.bincount()
    assert (train + test).sum() == 1797
    assert torch.equal(test, (train + test + 3) // 4)


@pytest.mark.parametrize(("name", "images"), [("mnist", 60_000), ("cifar100", 50_000)])
@pytest.mark.slow
def test_the_real_data_has_its_published_size_and_statistics(shared_data, name, images):
    dataset = load_dataset(name, shared_data)
    assert (len(dataset.train.labels), len(dataset.test.labels)) == (images, 10_000)
    pixels = dataset.train.inputs[torch.randperm(images)[:5000]].flatten(0, 2).double()
    assert pixels.mean(0).tolist() == pytest.approx(dataset.mean, rel=0.02)
    assert pixels.std(0).tolist() == pytest.approx(dataset.std, rel=0.02)
