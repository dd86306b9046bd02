"""What the command costs as a user runs it, in CPU seconds with start-up, and what serving costs."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import data_sets
import onnxruntime
import torch
from PIL import Image
from sequences import examples_of

import layerkeep as lk
from layerkeep.cli import main

SIZES = {"pacs": 150, "banking77": 300}
SERVED = 64
ONLY_EMBEDDING = {
    "pacs": """
import pathlib, sys, timm, torch
from PIL import Image
model = timm.create_model("hf-hub:" + sys.argv[2], pretrained=True, num_classes=0).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
files = sorted(pathlib.Path(sys.argv[1]).glob("*/*"))
with torch.no_grad():
    for at in range(0, len(files), 8):
        model(torch.stack([prepare(Image.open(file).convert("RGB")) for file in files[at : at + 8]]))
""",
    "banking77": """
import csv, sys, torch, transformers
model = transformers.AutoModel.from_pretrained(sys.argv[2])
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[2])
texts = sorted((row["text"] for row in csv.DictReader(open(sys.argv[1], encoding="utf-8"))), key=len)
with torch.no_grad():
    for at in range(0, len(texts), 32):
        model(**tokenizer(texts[at : at + 32], padding=True, return_tensors="pt"))
""",
}


def layerkeep(*arguments: object) -> None:
    """In this process."""
    with contextlib.redirect_stdout(sys.stderr):
        try:
            main(list(map(str, arguments)))
        except SystemExit as stop:
            if stop.code:
                raise


def run(*arguments: object) -> dict:
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            output.seek(0)
            sys.exit(output.read())
    return {"seconds": round(usage.ru_utime + usage.ru_stime, 1)}


def months(name: str, scratch: Path) -> list[Path]:
    halves = data_sets.in_updates(data_sets.read(name, "train"), 5 if name == "banking77" else 2)
    return [data_sets.write(rows[: SIZES[name]], scratch / str(at)) for at, rows in enumerate(halves[:2])]


def update(name: str, folder: Path, data: Path) -> dict:
    def size() -> int:
        return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())

    before, options = size(), ("--model", data_sets.MODELS[name], "--device", "cpu")
    cost = run("-m", "layerkeep", "learn", folder, data, *options)
    return cost | {"megabytes": round((size() - before) / 1e6, 1)}


def costs(name: str) -> dict:
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        folder, (january, february) = scratch / "model", months(name, scratch)
        found = {"first": update(name, folder, january), "second": update(name, folder, february)}
        found["embedding"] = run("-c", ONLY_EMBEDDING[name], february, data_sets.MODELS[name])
        found |= serving(name, folder, scratch)
        if name == "pacs":
            with mock.patch.object(Image, "open", wraps=Image.open) as opened:
                layerkeep("learn", folder, february, "--force")
            found["opened"] = opened.call_count / SIZES[name]
    return found


def serving(name: str, folder: Path, scratch: Path) -> dict:
    model, examples = lk.load_model(folder), examples_of(data_sets.read(name, "test")[:SERVED])
    inputs = list(map(examples.read, range(SERVED)))
    model.predict(inputs[:8])
    start = time.process_time()
    expected = model.probabilities(inputs)
    middle = time.process_time()
    for each in inputs:
        model.probabilities(each)
    speed_up = (time.process_time() - middle) / (middle - start)

    layerkeep("export", folder, scratch / "onnx", "--onnx")
    batch = model.encode(inputs)
    feed = {"pixel_values": batch.contiguous()}
    if examples.kind == "text":
        feed = {"input_ids": batch.clamp(min=0), "attention_mask": (batch >= 0).long()}
    session = onnxruntime.InferenceSession(scratch / "onnx" / "model.onnx")
    (found,) = session.run(["probabilities"], {key: tensor.numpy() for key, tensor in feed.items()})
    return {
        "batch_speed_up": round(speed_up, 2),
        "onnx_gap": (torch.from_numpy(found) - expected).abs().max().item(),
    }
