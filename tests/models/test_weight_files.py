"""No pickle is opened and no conversion is asked for. A local folder stands in for the Hub."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import errors

from layerkeep import LayerkeepError
from layerkeep.models import loading, weight_files
from layerkeep.models.backbones import open_backbone


def without_response(kind):
    """The Hub's errors take an HTTP response, whose class differs between versions."""
    return kind.__new__(kind, "401 Client Error.")


@pytest.fixture(autouse=True)
def _no_pickle(monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was opened"))


@pytest.fixture
def serve(monkeypatch):
    def serving(folder, absent=errors.RemoteEntryNotFoundError):
        def download(repository, name):
            if not Path(folder, name).exists():
                raise without_response(absent)
            return str(Path(folder, name))

        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)

    return serving


def copy_with_weights_in(name, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "model.safetensors").rename(copy / name)
    return copy


def load_from_hub(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    with loading.explained_load("owner/model", "text"):
        loading.load_transformers(None, "owner/model", config)  # Transformers is never reached.


@pytest.mark.parametrize("pickle", ["pytorch_model.bin", "model.pth", "open_clip_pytorch_model.bin"])
@pytest.mark.parametrize("model", ["TimmResNet", "ResNet"])
def test_a_pickle_beside_other_safetensors_is_refused(model, pickle, source, tmp_path):
    folder = copy_with_weights_in("ema.safetensors", source(model), tmp_path)
    (folder / pickle).touch()
    with pytest.raises(LayerkeepError, match=r"has no model\.safetensors"):
        open_backbone(str(folder), "image")
    assert open_backbone(str(folder), "image", weights=folder / "ema.safetensors").features


def test_timm_weights_may_have_another_name(source, tmp_path):
    assert open_backbone(
        str(copy_with_weights_in("best.safetensors", source("TimmResNet"), tmp_path)), "image"
    )


def test_a_pickle_that_the_configuration_names_is_refused(source, tmp_path):
    folder = shutil.copytree(source("ResNet"), tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text()) | {"transformers_weights": "adapter_model.bin"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(LayerkeepError, match="opens no pickle"):
        open_backbone(str(folder), "image")


def test_a_transformers_repository_needs_safetensors_whole_or_in_shards(source, serve, tmp_path):
    serve(folder := copy_with_weights_in("pytorch_model.bin", source("Bert"), tmp_path))
    with pytest.raises(LayerkeepError, match=r"^owner/model has no model\.safetensors"):
        load_from_hub(folder)
    (folder / "model.safetensors.index.json").touch()
    weight_files.require_for_transformers("owner/model", None)


@pytest.mark.parametrize("name", ["hf-hub:owner/model", "resnet18"])
def test_a_timm_repository_needs_safetensors(name, source, serve, tmp_path):
    serve(source("TimmResNet"))
    weight_files.require_for_timm(name)
    serve(copy_with_weights_in("pytorch_model.bin", source("TimmResNet"), tmp_path))
    with pytest.raises(LayerkeepError, match="opens no pickle"):
        weight_files.require_for_timm(name)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError, "It is gated.*hf auth login"),
        (errors.RepositoryNotFoundError, "no such model, or it is private"),
        (errors.LocalEntryNotFoundError, "Check the name, the network"),
    ],
)
def test_a_repository_out_of_reach_is_not_blamed_for_its_format(error, message, source, serve, tmp_path):
    serve(tmp_path, absent=error)
    with pytest.raises(LayerkeepError, match=message):
        open_backbone("owner/model", "text")
    with pytest.raises(LayerkeepError, match=message):  # Its configuration may be in the cache.
        load_from_hub(source("Bert"))
