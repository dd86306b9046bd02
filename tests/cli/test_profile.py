import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hessian_oracles import DenseHessian
from PIL import Image
from safetensors.torch import save_model
from tiny_model_folders import FIXTURES, sample, write_data
from torch import nn

import layerkeep as lk

NETWORK = """
import torch
from torch import nn

def build():
    print("building")
    torch.manual_seed(1)
    return nn.Sequential(nn.Flatten(), nn.Linear(12, 3), nn.Tanh(), nn.Linear(3, 2))
"""
PIXELS = np.random.default_rng(0).integers(256, size=(6, 2, 2, 3), dtype=np.uint8)
LABELS = np.array([0, 1, 1, 0, 1, 0])
INPUTS, TARGETS = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255, torch.from_numpy(LABELS)
TEXTS = ["a b b", "b, a", "a a b a", "b b\nb", "a b", "b a a"]


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Flatten(), nn.Linear(12, 3), nn.Tanh(), nn.Linear(3, 2))


@pytest.fixture
def profile(layerkeep):
    """The JSON of a profile, in a folder that holds a model and the same data in every format."""
    Path("net.py").write_text(NETWORK)
    np.savez("images.npz", x=PIXELS, y=LABELS)
    np.savez("arrays.npz", inputs=INPUTS.double().numpy(), labels=LABELS)
    files, encoded = [], []
    for index, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        files.append(Path("folder", ["cat", "dog"][label], f"{index}.png"))
        files[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(files[-1])
        encoded.append({"bytes": files[-1].read_bytes(), "path": None})
    pq.write_table(pa.table({"image": encoded, "label": LABELS}), "images.parquet")
    Path("images.csv").write_text("path,label\n" + "".join(f"{file},{file.parent.name}\n" for file in files))
    Path("texts.csv").write_text(
        "text,label\n" + "".join(f'"{t}",{y}\n' for t, y in zip(TEXTS, LABELS, strict=True))
    )

    def call(*arguments):
        finished = layerkeep("profile", "--batches", 1, "--device", "cpu", "--json", *arguments)
        assert finished.status == 0, finished.err
        return json.loads(finished.out)

    return call


@pytest.mark.parametrize("data", ["images.npz", "arrays.npz", "folder", "images.parquet", "images.csv"])
def test_every_format_gives_the_dense_hessians_eigenvalues(profile, data):
    expected = DenseHessian(network(), INPUTS, TARGETS).eigenvalues()
    assert profile("net.py:build", data)["eigenvalues"] == pytest.approx(expected, rel=0.01)


def test_every_measurement_equals_the_librarys(profile):
    before, after, data = network(), network(), [(INPUTS, TARGETS)]
    after[1].weight.data += 0.1
    save_model(after, "after.safetensors")
    Path("after.json").write_text(
        json.dumps(profile("net.py:build", "folder", "--weights", "after.safetensors"))
    )
    options = "--top 2 --coupling all --proxies --update after.safetensors --compare after.safetensors"
    found = profile(
        "net.py:build", "arrays.npz", *options.split(), "--compare", "after.json", "--compare", "untrained"
    )
    expected = lk.profile(before, data, top=2, coupling="all", proxies=True).to_dict()
    for key in ("eigenvalues", "kappa_eff", "mean_trace", "mean_fisher"):
        assert found[key] == pytest.approx(expected[key], rel=1e-3)
    assert found["spectra"]["1"] == pytest.approx(expected["spectra"]["1"], rel=1e-3)
    assert found["update"]["measured"] == pytest.approx(
        lk.analyze_update(before, after, data).measured, rel=1e-3
    )
    compared = found["comparison"]["eigenvalues"]
    for name in ("after.safetensors", "after.json"):
        assert compared[name] == pytest.approx(lk.profile(after, data).eigenvalues, rel=1e-3)
    assert compared["untrained"] != pytest.approx(compared["this"], rel=0.01)


def test_the_printed_profile_ends_in_advice_and_the_plots_are_written(layerkeep):
    options = "--samples 4 --plot profile.png --plot-coupling rho.svg --device cpu"
    finished = layerkeep("profile", "small-cnn", "digits", *options.split())
    assert finished.status == 0
    table, notes, advice = finished.out.split("\n\n")
    assert "spread" in table
    assert "κ_eff" in notes
    assert advice.startswith("Advice:")
    assert Image.open(io.BytesIO(Path("profile.png").read_bytes())).format == "PNG"
    assert "<svg" in Path("rho.svg").read_text()


def test_a_timm_folder_gets_its_own_preprocessing(profile):
    timm = pytest.importorskip("timm")
    settings = {"img_size": 16, "embed_dim": 6, "depth": 1, "num_classes": 2}
    model = timm.create_model("vit_tiny_patch16_224", **settings)
    preparation = {
        "input_size": [3, 16, 16],
        "mean": [0.1] * 3,
        "std": [2.0] * 3,
        "crop_pct": 1.0,
        "num_classes": 2,
    }
    config = {"architecture": "vit_tiny_patch16_224", "model_args": settings, "pretrained_cfg": preparation}
    Path("vit").mkdir()
    Path("vit/config.json").write_text(json.dumps(config))
    save_model(model, "vit/model.safetensors")
    pixels = np.random.default_rng(0).integers(256, size=(6, 16, 16, 3), dtype=np.uint8)
    np.savez("larger.npz", x=pixels, y=LABELS)
    inputs = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.1) / 2
    expected = lk.profile(model, [(inputs, TARGETS)]).eigenvalues
    assert profile("vit", "larger.npz")["eigenvalues"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("kind", ["classifier", "language model"])
def test_a_transformers_folder_reads_text(profile, kind):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2, ",": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    sizes = {"vocab_size": 4, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    if kind == "classifier":
        model = transformers.BertForSequenceClassification(
            transformers.BertConfig(**sizes, intermediate_size=4)
        )
        batch["labels"] = TARGETS
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    model.save_pretrained("text-model")
    tokenizer.save_pretrained("text-model")
    expected = lk.profile(model, [batch]).eigenvalues
    assert profile("text-model", "texts.csv")["eigenvalues"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("kind", ["image", "text"])
def test_a_model_folder_is_profiled_with_labels_matched_by_name(profile, kind):
    folder, colours = FIXTURES / "model-format-1" / kind, ["red", "white"]
    model = lk.load_model(folder)
    inputs = model.encode([sample(kind, colour, number) for colour in colours for number in range(2)])
    labels = torch.tensor([model.classes.index(colour) for colour in colours]).repeat_interleave(2)
    expected = lk.profile(model.network, [(inputs, labels)]).eigenvalues
    found = profile(folder, write_data(kind, Path("colours"), colours, each=2))
    assert found["eigenvalues"] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet18 folder", "such as timm/resnet18"),
        ("folder folder", "Could not load the model"),
        ("net.py:biuld folder", "defines no function 'biuld'"),
        ("gone.py:build folder", "no file 'gone.py'"),
        ("mlp nowhere", "no file or folder 'nowhere'"),
        ("mlp net.py", "Found no data"),
        ("mlp texts.csv", "no tokenizer"),
        ("net.py:build dogs.csv", "Cannot tell which of the model's 2 outputs"),
        ("mlp several.jsonl", "has several values"),
        ("mlp broken.parquet", "Could not read broken.parquet"),
        ("mlp pickled.npz", "Could not read pickled.npz"),
        ("mlp images.csv --label-column lable", "Did you mean 'label'"),
        ("net.py:build digits", "fails on this data"),
        ("mlp folder --weights net.py", "Could not load net.py"),
        ("mlp folder --compare gone.json", "Could not read a profile"),
        ("mlp folder --plot gone/profile.png", "no folder gone"),
        ("mlp folder --plot profile.txt", "End its name"),
        ("mlp folder --layers blocks", "Did you mean 'block'"),
    ],
)
def test_a_mistake_exits_with_its_cause(layerkeep, profile, arguments, message):
    Path("broken.parquet").write_text("not a table")
    Path("dogs.csv").write_text("path,label\nfolder/dog/1.png,dog\nfolder/dog/2.png,dog\n")
    Path("several.jsonl").write_text('{"image": "folder/cat/0.png", "label": ["cat", "pet"]}')
    np.savez("pickled.npz", x=np.array([{}], dtype=object), y=[0])
    finished = layerkeep("profile", *arguments.split(), "--json")
    assert (finished.status, finished.out) == (2, "")
    assert message in finished.err
