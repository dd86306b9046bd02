"""Tiny data for `layerkeep learn`, and the stored folders that every later release must open.

`python tests/tiny_model_folders.py` writes the fixture of the current format, and fails if it exists.
"""

import csv
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tiny_backbones import WORDS

import layerkeep as lk
from layerkeep.apps.classifier.folder.manifest import FORMAT_VERSION
from layerkeep.apps.classifier.learning.options import StartOptions, UpdateOptions
from layerkeep.apps.classifier.learning.updating import learn_into
from layerkeep.apps.classifier.learning.user_data import DataReader
from layerkeep.data.examples import Examples

FIXTURES = Path(__file__).parent / "fixtures"
COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 220, 30),
    "blue": (30, 30, 220),
    "white": (220, 220, 220),
    "black": (30, 30, 30),
}
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def sample(kind, colour, number):
    """An image of that colour, or a text of that colour's word. No random generator can change it."""
    if kind == "text":
        return " ".join([WORDS[list(COLOURS).index(colour)]] * 5 + [WORDS[10 + number]])
    ripple = (np.arange(8 * 8 * 3).reshape(8, 8, 3) * (7 + 2 * number)) % 41 - 20
    return Image.fromarray((ripple + COLOURS[colour]).astype(np.uint8))


def rows_of(kind, colours, each=10):
    """The same as `write_data`, in memory. A semicolon parts several labels."""
    names = colours if isinstance(colours, dict) else dict(zip(colours, colours, strict=True))
    inputs = [sample(kind, colour, number) for colour in names for number in range(each)]
    labels = [tuple(name.split(";")) for name in names.values() for _ in range(each)]
    return Examples(kind, inputs, several_labels=labels)


def write_data(kind, path, colours, each=10, first=0):
    """An image folder, or a CSV file. `colours` may map each colour to its class's name."""
    names = colours if isinstance(colours, dict) else dict(zip(colours, colours, strict=True))
    rows = [(sample(kind, colour, first + n), name) for colour, name in names.items() for n in range(each)]
    if kind == "text":
        with path.with_suffix(".csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "label"), *rows])
        return path.with_suffix(".csv")
    for number, (image, name) in enumerate(rows):
        (path / name).mkdir(parents=True, exist_ok=True)
        image.save(path / name / f"{number}.png")
    return path


def save_start(kind, folder, classes=None):
    """An untrained backbone, or with `classes` an image classifier."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if kind == "text":
            tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
            config = transformers.BertConfig(**SIZES, vocab_size=len(tokens), max_position_embeddings=8)
            model = transformers.BertModel(config)
            processor = transformers.BertTokenizer(vocab={token: n for n, token in enumerate(tokens)})
        else:
            config = transformers.ViTConfig(**SIZES, image_size=8, patch_size=4, initializer_range=0.2)
            config.num_labels = classes or 2
            model = (transformers.ViTForImageClassification if classes else transformers.ViTModel)(config)
            processor = transformers.ViTImageProcessor(size={"height": 8, "width": 8})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def learn(folder, data, start=None, **settings):
    chosen = UpdateOptions(device="cpu", **settings)
    return learn_into(folder, str(data), DataReader(), start or StartOptions(), chosen, lambda *_: None)


def two_updates(kind, folder, scratch, **settings):
    """Red and green in January, blue and white in February."""
    start = StartOptions(save_start(kind, scratch / "tiny"), max_length=8 if kind == "text" else None)
    learn(folder, write_data(kind, scratch / "january", ["red", "green"]), start, **settings)
    learn(folder, write_data(kind, scratch / "february", ["blue", "white"]))
    return folder


def probes(kind):
    return [sample(kind, colour, 20) for colour in COLOURS]


def write_fixture(root):
    root.mkdir()
    recorded = {}
    for kind, settings in (("image", {}), ("text", {"replay": 4, "epochs": 1})):
        with tempfile.TemporaryDirectory() as scratch:
            model = lk.load_model(two_updates(kind, root / kind, Path(scratch), **settings))
        (root / kind / ".layerkeep.lock").unlink(missing_ok=True)
        with torch.no_grad():
            recorded[kind] = {"classes": model.classes, "logits": model(model.encode(probes(kind))).tolist()}
    (root / "recorded.json").write_text(json.dumps(recorded, indent=2) + "\n")
    (root / ".gitattributes").write_text("* -text\n")  # other line endings would fail the checksums


if __name__ == "__main__":
    write_fixture(FIXTURES / f"model-format-{FORMAT_VERSION}")
