import os
import re
import stat
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from layerkeep import LayerkeepError
from layerkeep.apps.classifier.export import program
from layerkeep.apps.classifier.export import weights as export
from layerkeep.apps.classifier.export.onnx_graph import export_onnx
from layerkeep.apps.classifier.export.weights import export_classifier
from layerkeep.apps.classifier.network.starting import open_classifier
from layerkeep.data.examples import Examples

KEPT = {"keep_classes": True}


def probabilities(model, value):
    return dict(zip(model.classes, model(model.encoder([value]))[0].softmax(0).tolist(), strict=True))


@pytest.mark.parametrize(
    ("name", "kind", "options", "whole"),
    [
        ("TimmResNet", "image", {**KEPT, "image_size": 40}, True),
        ("timm_vit", "image", {"image_size": 48}, True),
        ("TimmDistilled", "image", {}, True),
        ("vit", "image", {"image_size": 20}, True),
        ("dinov2", "image", {}, True),
        ("ResNet", "image", KEPT, True),
        ("ResNet", "image", {"quadratic": True}, False),
        ("TimmResNet", "image", {"quadratic": True}, False),
        ("Beit", "image", {"image_size": 24}, False),
        ("bert", "text", {"max_length": 3, "quadratic": True}, False),
        ("Roberta", "text", KEPT, True),
        ("GPT2", "text", KEPT, False),
    ],
)
def test_the_readmes_program_gives_the_models_probabilities(
    learned, samples, tmp_path, monkeypatch, name, kind, options, whole
):
    model, folder = learned(name, kind, **options), tmp_path / "new" / "export"
    before = torch.get_rng_state()
    export_classifier(model, folder)
    assert torch.equal(torch.get_rng_state(), before)
    assert list(folder.parent.iterdir()) == [folder]
    assert (folder / "head.safetensors").exists() != whole
    modes = {stat.S_IMODE(file.stat().st_mode) for file in folder.rglob("*") if file.is_file()}
    assert len(modes) == 1
    assert not any(os.fsencode(tmp_path) in file.read_bytes() for file in folder.rglob("*.json"))
    assert_program_agrees(model, folder, samples, monkeypatch)


@pytest.mark.parametrize(("name", "kind"), [("ResNet", "image"), ("bert", "text")])
def test_an_onnx_export_gives_the_models_probabilities(learned, samples, tmp_path, monkeypatch, name, kind):
    model = learned(name, kind, quadratic=True)
    export_onnx(model, tmp_path)
    assert_program_agrees(model, tmp_path, samples, monkeypatch)
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize("bits", [None, 12])
def test_the_program_opens_any_image_as_predict_does(learned, tmp_path, monkeypatch, bits):
    monkeypatch.chdir(tmp_path)
    model, grey = learned("timm_vit", "image"), np.arange(64).reshape(8, 8)
    model.encoder = replace(model.encoder, bits=bits)
    palette = Image.fromarray(grey.astype(np.uint8)).convert("P")
    palette.info["transparency"] = 3
    deep = [(grey * factor).astype(np.uint16) for factor in (2, 60, *[1000] * (bits is None))]
    layered = [np.dstack([grey * 3] * channels).astype(np.uint8) for channels in (2, 4)]
    for image in [palette, *map(Image.fromarray, [*deep, *layered, (grey / 64).astype(np.float32)])]:
        image.save("photo.jpg", "TIFF" if image.mode == "F" else "PNG")
        exec(f"{program.imports(model)}\n{program.opening(model)}", results := {})
        with warnings.catch_warnings(action="ignore"):
            expected = model.as_input(Examples("image", ["photo.jpg"])).read(0)
        assert results["image"].tobytes() == expected.tobytes()


@pytest.mark.parametrize(("shares", "printed"), [([0.6, 0.1, 0.9], "['c', 'a']"), ([0.2, 0.4, 0.1], "['b']")])
def test_the_program_prints_every_label_and_at_least_one(learned, capsys, shares, printed):
    model = learned("timm_vit", "image")
    model.set_head("abc", model.head._replace(members=torch.ones(4, 3)))
    exec(program.answering(model), {"probabilities": dict(zip("abc", shares, strict=True))})
    assert capsys.readouterr().out.strip() == printed


def assert_program_agrees(model, folder, samples, monkeypatch):
    code = re.search(r"```python\n(.*)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    assert "layerkeep" not in code
    monkeypatch.chdir(folder)
    Image.fromarray(samples["image"][0]).save("photo.jpg", "PNG")
    exec(code.replace("Some text", "w1 w2 w3"), results := {})
    expected = probabilities(model, "w1 w2 w3" if model.kind == "text" else samples["image"][0])
    assert results["probabilities"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("name", "kind"), [("Dinov2", "image"), ("TimmResNet", "image"), ("Bert", "text")])
def test_a_transformers_pipeline_takes_an_export(learned, samples, tmp_path, name, kind):
    model, value = learned(name, kind, **KEPT), samples[kind][1]
    export_classifier(model, tmp_path)
    pipeline = transformers.pipeline(f"{kind}-classification", str(tmp_path), device="cpu")
    rows = pipeline(value, top_k=4, truncation=True) if kind == "text" else pipeline(Image.fromarray(value))
    scores = {row["label"]: row["score"] for row in rows}
    assert scores == pytest.approx(probabilities(model, value), abs=0.02)


def test_an_export_is_a_classifier_to_start_from_and_leaves_the_model_alone(learned, samples, tmp_path):
    model = learned("TimmViT", "image")
    expected = probabilities(model, samples["image"][0])
    export_classifier(model, tmp_path)
    again = open_classifier(str(tmp_path), "image", keep_classes=True)
    assert probabilities(again, samples["image"][0]) == expected == probabilities(model, samples["image"][0])


def test_what_exists_is_not_overwritten(learned, tmp_path):
    (tmp_path / "notes").write_text("mine")
    for target in (tmp_path, tmp_path / "notes"):
        with pytest.raises(LayerkeepError, match="not an empty folder"):
            export_classifier(learned("timm_vit", "image"), target)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_model_without_classes_is_refused(source, tmp_path):
    with pytest.raises(LayerkeepError, match="no classes yet"):
        export_classifier(open_classifier(source("timm_vit"), "image"), tmp_path)


@pytest.mark.parametrize("target", ["", "new"])
@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError("No space left"), LayerkeepError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_export_leaves_nothing(learned, tmp_path, monkeypatch, target, fault, raised):
    def fail(*_):
        raise fault

    monkeypatch.setattr(export, "readme", fail)
    with pytest.raises(raised):
        export_classifier(learned("timm_vit", "image"), tmp_path / target)
    assert not any(tmp_path.iterdir())


def test_an_interruption_while_the_files_move_in_takes_them_out_again(learned, tmp_path, monkeypatch):
    rename = Path.rename

    def interrupted(path, target):
        if target == tmp_path / "model.safetensors":
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export_classifier(learned("timm_vit", "image"), tmp_path)
    assert not any(tmp_path.iterdir())
