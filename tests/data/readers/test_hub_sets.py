"""The real `datasets` library, with a local folder in place of the Hub's repository."""

from pathlib import Path

import pytest
from saved_data import pairs, png, write

from layerkeep import LayerkeepError
from layerkeep.data.readers.columns import Columns
from layerkeep.data.readers.sources import read_examples, read_test_split

datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.usefixtures("empty_folder")

CARD = """---
configs:
- config_name: small
  default: true
  data_files:
  - {split: train, path: train.parquet}
  - {split: test, path: test.parquet}
  - {split: extra, path: extra.parquet}
---
"""


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Its split `extra` is damaged, so that touching it fails."""
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    images = [{"bytes": png(shade), "path": None} for shade in range(3)]
    rows = datasets.Dataset.from_dict({"image": images, "label": [0, 1, 1]}, features)
    write("pets/README.md", CARD)
    write("pets/extra.parquet", "cut off")
    rows.select([1, 0]).to_parquet("pets/train.parquet")
    rows.select([2]).to_parquet("pets/test.parquet")
    builder = datasets.load_dataset_builder
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(
        datasets,
        "load_dataset_builder",
        lambda _, *rest, **more: builder(str(tmp_path / "pets"), *rest, **more),
    )


def test_only_the_split_in_use_is_fetched_with_its_class_names(repository):
    assert pairs("owner/pets") == [(1, "dog"), (0, "cat")]
    assert [file.name for file in Path("cache").rglob("*.arrow")] == ["pets-train.arrow"]
    assert pairs("owner/pets:small:test") == [(2, "dog")]
    assert read_test_split("owner/pets", Columns()).place(0) == "owner/pets:test, row 1"
    assert read_test_split("owner/pets:train", Columns()) is None
    with pytest.raises(LayerkeepError, match="Did you mean 'test'"):
        read_examples("owner/pets:tests")


def test_a_fetched_split_opens_offline(repository, monkeypatch):
    from datasets.packaged_modules.cache.cache import Cache

    def cached(_, config, cache_dir):
        return Cache(cache_dir, dataset_name="pets", config_name=config, version="auto", hash="auto")

    online = pairs("owner/pets"), read_test_split("owner/pets", Columns()).count
    monkeypatch.setattr(datasets, "load_dataset_builder", cached)
    assert (pairs("owner/pets"), read_test_split("owner/pets", Columns()).count) == online


def test_a_gated_data_set_is_called_so(monkeypatch):
    def refuse(name, *_, **__):
        raise datasets.exceptions.DatasetNotFoundError(f"Dataset '{name}' is a gated dataset on the Hub.")

    monkeypatch.setattr(datasets, "load_dataset_builder", refuse)
    with pytest.raises(LayerkeepError, match=r"^owner/pets is a gated data set.*hf auth login"):
        read_examples("owner/pets")
