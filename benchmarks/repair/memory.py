"""The memory of an audit, a repair and a merge of four LoRA adapters, over that of their base's weights.

    python benchmarks/repair/memory.py --model HuggingFaceTB/SmolLM2-360M-Instruct --dtype float32
    python benchmarks/repair/memory.py --model FOLDER --device cuda
    python benchmarks/repair/memory.py    # a tiny model with random weights; nothing is downloaded

"weights" is the peak, at any operator, of the tensors that have the shape of a matrix of the model or an
adapter, on any device and mapped from a file or not. "all" is the peak of everything: on an accelerator the
allocated memory, and on the CPU the rise of the resident memory. The rows are few and short, so a real job's
activations come on top. A merge may keep 64 MiB of its result in memory, which for the tiny model is all
of it. Each case runs in a forked process of its own.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import resource
import sys
import tempfile
import time
import weakref
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import peft
import tokenizers
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import layerkeep as lk
from layerkeep.cli import main as command

ADAPTERS, RANK = ["one", "two", "three", "four"], 16
ROWS, TOKENS, STEPS = 5, 6, 2
COMMANDS = {
    "audit": f"audit base one --old two.jsonl --samples {ROWS} --no-checks",
    "repair": f"repair base one --new one.jsonl --old two.jsonl --steps {STEPS} --strength 1 --out OUT",
    "merge": "merge base one two three four --data one.jsonl two.jsonl three.jsonl four.jsonl --out OUT",
}


class LiveWeights(TorchDispatchMode):
    """Counts each storage from the first operator that touches it until it is freed."""

    def __init__(self, shapes):
        super().__init__()
        self.shapes, self.sizes, self.now, self.peak = shapes, {}, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # a weight that is not held is read first, and that is counted
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves((args, result)):
            is_weight = isinstance(tensor, torch.Tensor) and tensor.shape in self.shapes
            if is_weight and tensor.is_contiguous() and not tensor.is_meta:
                self._count(tensor)
        return result

    def _count(self, tensor):
        storage = tensor.untyped_storage()
        if (key := (tensor.device, storage.data_ptr())) not in self.sizes:
            self.sizes[key] = tensor.nbytes
            self.now += tensor.nbytes
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._forget, key)

    def _forget(self, key):
        self.now -= self.sizes.pop(key)


def tiny_model():
    words = {f"w{number}": number for number in range(512)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    sizes = {"hidden_size": 128, "intermediate_size": 320, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(words), **sizes))
    return model, transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="w2")


def prepare(options):
    """Writes the base, and four adapters with the rows that each has learned. Gives the matrices' shapes."""
    torch.manual_seed(0)
    if options.model is None:
        model, tokenizer = tiny_model()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=options.dtype or "auto"
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    if options.model and Path(options.model).is_dir() and not options.dtype:
        Path("base").symlink_to(options.model)
    else:
        model.save_pretrained("base")
        tokenizer.save_pretrained("base")
    size, dtype = sum(value.nbytes for value in model.parameters()), model.dtype
    model.to(options.device)
    for name in ADAPTERS:
        texts = tokenizer.batch_decode(torch.randint(len(tokenizer) // 2, len(tokenizer), (ROWS, TOKENS)))
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
        config = peft.LoraConfig(r=RANK if options.model else 2, target_modules="all-linear")
        tuned = peft.get_peft_model(model, config)
        optimizer = torch.optim.Adam([value for value in tuned.parameters() if value.requires_grad], 3e-4)
        (batch,) = batches(tokenizer, name)
        tuned(
            batch["input_ids"].to(options.device), labels=batch["labels"].to(options.device)
        ).loss.backward()
        optimizer.step()
        tuned.save_pretrained(name)
        shapes = {value.shape for value in tuned.parameters() if value.ndim > 1}
        model = tuned.unload()
    return size, dtype, shapes


def batches(tokenizer, name):
    texts = [json.loads(line)["text"] for line in Path(f"{name}.jsonl").read_text().splitlines()]
    rows = tokenizer(texts)["input_ids"]
    tokens = torch.tensor([row[: min(map(len, rows))] for row in rows])
    return [{"input_ids": tokens, "labels": tokens}]


def by_command(task, device):
    with tempfile.TemporaryDirectory(dir=".") as out, contextlib.redirect_stdout(io.StringIO()):
        try:
            command([*COMMANDS[task].replace("OUT", f"{out}/out").split(), "--device", device])
        except SystemExit as stop:
            if stop.code:
                raise RuntimeError(f"layerkeep {task} failed.") from stop


def in_python(task, device):
    base = transformers.AutoModelForCausalLM.from_pretrained("base").to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    data = {name: batches(tokenizer, name) for name in ADAPTERS}
    tuned = peft.PeftModel.from_pretrained(base, "one", adapter_name="one")
    if task == "audit":
        lk.audit(base, tuned, data["two"])
    elif task == "repair":
        lk.repair(
            base, tuned, new=data["one"], old=data["two"], steps=STEPS, strength=1, report=None, in_place=True
        )
    else:
        for name in ADAPTERS[1:]:
            tuned.load_adapter(name, name)
        lk.merge(tuned, data.items(), report=None, in_place=True)


ROUTES = {"command": by_command, "python": in_python}


def measure(route, task, device, shapes):
    before, start = resident_peak(), time.perf_counter()
    with LiveWeights(shapes) as weights:
        ROUTES[route](task, device)
    everything = (
        resident_peak() - before if device == "cpu" else torch.accelerator.max_memory_allocated(device)
    )
    return weights.peak, everything, time.perf_counter() - start


def resident_peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="A causal language model's name on the Hub, or its folder.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="Default: the stored one.")
    parser.add_argument("--tasks", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    options = parser.parse_args()
    if options.model and Path(options.model).is_dir():
        options.model = str(Path(options.model).resolve())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    _ = lk.audit, lk.repair, lk.merge, transformers.LlamaForCausalLM  # imported once, before the forks
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        size, dtype, shapes = apart(prepare, options)
        print(f"{options.model or 'A tiny model'} on {options.device}: {size / 1e9:.3g} GB in {dtype}")
        print("| task | route | weights | all | seconds |\n| --- | --- | --- | --- | --- |", flush=True)
        for task in options.tasks:
            for route in options.routes:
                weights, everything, seconds = apart(measure, route, task, options.device, shapes)
                ratios = f"{weights / size:.2f} | {everything / size:.2f}"
                print(f"| {task} | {route} | {ratios} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
