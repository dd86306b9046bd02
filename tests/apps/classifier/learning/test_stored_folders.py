"""What a release stored opens in every later one. These fixtures are never regenerated."""

import json
import shutil

import pytest
import torch
from tiny_model_folders import FIXTURES, learn, probes, write_data

import layerkeep as lk
from layerkeep.apps.classifier.folder.manifest import ModelFolder


@pytest.mark.parametrize("kind", ["image", "text"])
@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_stored_folder_predicts_as_recorded_and_learns_on(number, kind, tmp_path):
    recorded = json.loads((FIXTURES / f"model-format-{number}" / "recorded.json").read_text())[kind]
    folder = shutil.copytree(FIXTURES / f"model-format-{number}" / kind, tmp_path / "shop")
    model = lk.load_model(folder)
    assert model.classes == recorded["classes"]
    logits = model(model.encode(probes(kind)))
    torch.testing.assert_close(logits, torch.tensor(recorded["logits"]), rtol=1e-3, atol=1e-2)

    (frozen,) = learn(folder, write_data(kind, tmp_path / "march", ["black"]))
    assert (frozen.number, frozen.parent, frozen.account.drift) == (3, 2, 0)
    assert list(frozen.account.forecast) == recorded["classes"]
    assert frozen.account.forecast_reads_high == (number == 1)
    assert frozen.account.kept_samples == (4 if kind == "text" else 0)
    assert lk.load_model(folder, version=2).classes == recorded["classes"]
    for old in "12":
        shutil.rmtree(folder / "versions" / old)
    (trained,) = learn(folder, write_data(kind, tmp_path / "april", ["black"], each=12), epochs=1, force=True)
    assert trained.account.drift > 0
    assert lk.load_model(folder).predict(probes(kind)) == ["red", "green", "blue", "white", "black"]


def test_a_version_stores_only_what_changed_and_shared_files_go_with_their_last_user(tmp_path):
    folder = shutil.copytree(FIXTURES / "model-format-2" / "text", tmp_path / "shop")
    march = write_data("text", tmp_path / "march", ["black", "red"])
    learn(folder, march, force=True)
    assert len(list(folder.rglob("model.safetensors"))) == len(list(folder.rglob("keeper.safetensors"))) == 1
    assert sorted(file.name for file in (folder / "shared" / "3").iterdir()) == [
        "class-1.safetensors",
        "class-4.safetensors",
    ]
    (trained,) = learn(folder, march, epochs=1, force=True)
    for old in "123":
        shutil.rmtree(folder / "versions" / old)
    assert len(list(folder.rglob("model.safetensors"))) == 2
    (last,) = learn(folder, march, force=True)
    kept = {file.relative_to(folder / "shared").as_posix() for file in folder.glob("shared/*/**/*.*")}
    assert kept == {*trained.shared, *last.shared} and "1/backbone/model.safetensors" not in kept

    (folder / "shared" / "4" / "backbone" / "config.json").write_text("{}")
    with pytest.raises(lk.LayerkeepError, match=r"config\.json is damaged"):
        ModelFolder(folder).network()
