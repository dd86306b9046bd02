import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from layerkeep import LayerkeepError
from layerkeep.apps.classifier.folder.stored import load_classifier, save_classifier
from layerkeep.apps.classifier.network.starting import open_classifier

KEPT = {"keep_classes": True}


@pytest.fixture
def umask():
    before = os.umask(0o027)
    yield
    os.umask(before)


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("timm_vit", "image", {"image_size": 48}),
        ("TimmResNet", "image", {**KEPT, "image_size": 40}),
        ("TimmResNet", "image", {"quadratic": True}),
        ("vit", "image", {"image_size": 20}),
        ("dinov2", "image", {}),
        ("Beit", "image", {"image_size": 24}),
        ("ViT", "image", {**KEPT, "image_size": 24}),
        ("Dinov2", "image", KEPT),
        ("ResNet", "image", KEPT),
        ("bert", "text", {"max_length": 8}),
        ("Bert", "text", KEPT),
        ("DistilBert", "text", KEPT),
        ("GPT2", "text", KEPT),
    ],
)
def test_a_moved_folder_of_plain_files_gives_the_same_model(
    learned, source, samples, tmp_path, umask, name, kind, options
):
    model = learned(name, kind, **options)
    before = torch.get_rng_state()
    save_classifier(model, tmp_path / "first")
    folder = (tmp_path / "first").rename(tmp_path / "moved")
    loaded = load_classifier(folder)
    assert torch.equal(torch.get_rng_state(), before)
    for file in filter(Path.is_file, folder.rglob("*")):
        assert file.suffix in (".json", ".safetensors")
        assert stat.S_IMODE(file.stat().st_mode) == 0o640
        assert os.fsencode(Path(source(name)).parent) not in file.read_bytes()
    shutil.rmtree(folder)
    assert loaded.classes == model.classes
    assert not any(module.training for module in loaded.modules())
    assert list(loaded.state_dict()) == list(model.state_dict())
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    assert torch.equal(loaded(loaded.encoder(samples[kind])), model(model.encoder(samples[kind])))


@pytest.mark.parametrize(("name", "kind"), [("TimmResNet", "image"), ("bert", "text")])
def test_a_loaded_model_without_classes_is_stored_again_without_its_path(source, tmp_path, name, kind):
    model = open_classifier(source(name), kind)
    save_classifier(model, tmp_path / "first")
    save_classifier(load_classifier(tmp_path / "first"), tmp_path / "second")
    torch.testing.assert_close(load_classifier(tmp_path / "second").state_dict(), model.state_dict())
    assert not any(os.fsencode(tmp_path) in file.read_bytes() for file in tmp_path.rglob("*.json"))


@pytest.mark.parametrize("name", ["TimmResNet", "ResNet"])
def test_a_channels_last_model_is_stored(learned, tmp_path, name):
    model = learned(name, "image").to(memory_format=torch.channels_last)
    save_classifier(model, tmp_path)
    torch.testing.assert_close(load_classifier(tmp_path).state_dict(), model.state_dict())


def test_a_chat_template_is_not_stored(learned, tmp_path):
    model = learned("bert", "text")
    model.encoder.tokenizer.chat_template = "{{ messages }}"
    save_classifier(model, tmp_path)
    assert load_classifier(tmp_path).encoder.tokenizer.chat_template is None


@pytest.mark.parametrize(("name", "kind"), [("timm_vit", "image"), ("bert", "text")])
def test_any_missing_or_truncated_file_is_an_error(learned, tmp_path, name, kind):
    save_classifier(learned(name, kind), tmp_path)
    for file in [file for file in tmp_path.rglob("*") if file.is_file()]:
        content = file.read_bytes()
        file.unlink()
        with pytest.raises(LayerkeepError, match=file.name):
            load_classifier(tmp_path)
        file.write_bytes(content[: len(content) // 2])
        with pytest.raises(LayerkeepError, match="damaged"):
            load_classifier(tmp_path)
        file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "kind", "weight"),
    [("TimmViT", "image", "norm.bias"), ("Bert", "text", "bert.pooler.dense.bias")],
)
def test_a_missing_weight_is_never_left_random(learned, tmp_path, name, kind, weight):
    save_classifier(learned(name, kind, **KEPT), tmp_path)
    file = tmp_path / "backbone" / "model.safetensors"
    save_file({key: value.clone() for key, value in load_file(file).items() if key != weight}, file)
    with pytest.raises(LayerkeepError, match="damaged"):
        load_classifier(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"), [({"classes": ["one"]}, "not for 1 classes"), ({"network": "other"}, "unknown")]
)
def test_a_description_of_another_model_is_an_error(learned, tmp_path, change, message):
    save_classifier(learned("timm_vit", "image"), tmp_path)
    file = tmp_path / "classifier.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(LayerkeepError, match=message):
        load_classifier(tmp_path)
