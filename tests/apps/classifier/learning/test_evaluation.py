import warnings

import numpy as np
import pytest

from layerkeep import LayerkeepWarning
from layerkeep.apps.classifier.learning.evaluation import read_checks


@pytest.fixture(autouse=True)
def splits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("tables/train.csv", "tables/val.csv", "folders/train/a.csv", "folders/val/a.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("text,label\na,b\n")
    np.savez("arrays.npz", x_train=["a"], y_train=[0], x_val=["b"], y_val=[0])


@pytest.mark.parametrize("source", ["tables", "folders", "arrays.npz"])
def test_measuring_the_training_split_brings_a_warning(source):
    with pytest.warns(LayerkeepWarning, match="no test split"):
        assert read_checks(source, None, None, None).read(0) == "a"


@pytest.mark.parametrize(
    ("source", "columns"),
    [("tables/train.csv", (None, None)), ("folders/val", (None, None)), ("arrays.npz", ("x_val", "y_val"))],
)
def test_a_named_split_brings_none(source, columns):
    with warnings.catch_warnings(action="error"):
        assert read_checks(source, None, *columns).count == 1
