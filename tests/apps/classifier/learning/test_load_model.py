import shutil
import subprocess
import sys

import pytest
import torch
from tiny_model_folders import FIXTURES, probes, sample

import layerkeep as lk

STORED = FIXTURES / "model-format-1"


def test_paths_and_pil_images_give_the_same_answers(tmp_path):
    model, image = lk.load_model(str(STORED / "image")), sample("image", "blue", 20)
    image.save(tmp_path / "photo.png")
    assert not any(module.training for module in model.modules())
    forms = [image, tmp_path / "photo.png", str(tmp_path / "photo.png")]
    assert [model.predict(form) for form in forms] == model.predict(iter(forms)) == ["blue"] * 3
    assert model.predict([]) == []


def test_probabilities_are_the_softmax_of_the_module_in_any_batching_and_precision():
    model, images = lk.load_model(STORED / "image").double(), probes("image") * 8
    expected = model(model.encode(images)).softmax(1).float()
    torch.testing.assert_close(model.probabilities(images), expected)


def test_a_string_is_one_text_and_other_inputs_are_refused():
    model = lk.load_model(STORED / "text")
    assert model.predict(sample("text", "red", 20)) == "red"
    with pytest.raises(lk.LayerkeepError, match="texts as strings"):
        model.predict(probes("image"))


def test_loading_writes_nothing_and_draws_no_random_numbers(tmp_path):
    folder = shutil.copytree(STORED / "image", tmp_path / "shop")
    files, state = sorted(folder.rglob("*")), torch.get_rng_state()
    lk.load_model(folder)
    assert sorted(folder.rglob("*")) == files
    assert torch.equal(torch.get_rng_state(), state)


def test_importing_layerkeep_loads_none_of_what_a_model_folder_needs():
    heavy = {"pydantic", "PIL", "pyarrow", "filelock", "timm", "transformers", "typer"}
    code = f"import sys, layerkeep; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
