"""What `KeeperCallback()` costs beside plain training, on the job of facts and with the stock model's code.

    python benchmarks/answers/costs.py time --model 135M
    python benchmarks/answers/costs.py memory --model 360M

On a CPU it counts processor time and resident memory, and on an accelerator wall time and allocated memory.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from jobs import Job, facts
from models import DEVICE, load_model, load_tokenizer
from tuning import RATE, as_tokens, tune, with_adapter

from layerkeep.integrations.transformers import KeeperCallback
from layerkeep.writing.generation import NEAR_SAMPLES

JOB = facts(Path(), "test")
STEPS_OF_16, STEPS_FOR_MEMORY = 7, 3


def clock() -> float:
    if DEVICE.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def fresh_model(name: str) -> Any:
    """In float32 on a CPU, since not every one is quick in bfloat16."""
    return with_adapter(load_model(name, dtype=torch.float32 if DEVICE.type == "cpu" else "auto"), 0)


def plain_steps(name: str, job: Job) -> Iterator[None]:
    """Without a Trainer, whose own time so counts against protection."""
    model, tokenizer = fresh_model(name).train(), load_tokenizer(name)
    trained = [value for value in model.parameters() if value.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, fused=True)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    rows = as_tokens(tokenizer, job.pairs)
    batches = torch.utils.data.DataLoader(rows, job.batch, shuffle=True, collate_fn=collate)
    while True:
        for batch in batches:
            yield
            model(**batch.to(DEVICE), use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()


class TakingTurns(transformers.TrainerCallback):
    """A plain step follows each protected one, so that a change in the machine's speed meets both."""

    def __init__(self, name: str, job: Job, samples: int | None = None) -> None:
        next(steps := plain_steps(name, job))
        self._steps, self.plain, self.protected = steps, [], []
        model, tokenizer = fresh_model(name), load_tokenizer(name)
        self._last = clock()
        tune(model, tokenizer, job, 0, callbacks=[KeeperCallback(samples=samples), self])
        self.ending = self._lap()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.preparation = self._lap()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.protected.append(self._lap())
        next(self._steps)
        self.plain.append(self._lap())

    def _lap(self) -> float:
        before, self._last = self._last, clock()
        return self._last - before


def print_times(name: str, steps: int) -> None:
    """The second run finds the cache that the first has filled, and has batches of 16. It is short, so it is
    told to write as much as the whole job does."""
    with tempfile.TemporaryDirectory() as os.environ["LAYERKEEP_CACHE"]:
        first = TakingTurns(name, JOB._replace(steps=steps))
        second = TakingTurns(
            name, JOB._replace(steps=STEPS_OF_16, batch=16, pairs=JOB.pairs * 8), NEAR_SAMPLES
        )
    plain, rest = sum(first.plain), sum(first.protected) + first.ending
    print(f"the plain job: {plain:.1f} s; protected steps: {rest:.1f} s, with {first.ending:.1f} s to end")
    for cache, run in (("an empty cache", first), ("the cache", second)):
        ratio = (run.preparation + rest) / plain
        print(f"the whole job with {cache}: {ratio:.2f}, of which {run.preparation:.1f} s to prepare")
    print(f"a step at a batch of 16: {sum(second.protected[1:]) / sum(second.plain[1:]):.2f}")


def peak_bytes(name: str, is_protected: bool) -> int:
    """With the weights and the preparation, but without the libraries."""

    def resident(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    before = resident("VmRSS") if DEVICE.type == "cpu" else 0
    model, job = fresh_model(name), JOB._replace(steps=STEPS_FOR_MEMORY)
    with tempfile.TemporaryDirectory() as os.environ["LAYERKEEP_CACHE"]:
        callbacks = [KeeperCallback(samples=NEAR_SAMPLES)] if is_protected else []
        tune(model, load_tokenizer(name), job, 0, callbacks=callbacks, gradient_checkpointing=True)
    return resident("VmHWM") - before if DEVICE.type == "cpu" else torch.accelerator.max_memory_allocated()


def print_memory(name: str, _steps: int) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        plain, protected = pool.map(peak_bytes, (name, name), (False, True))
    print(f"peak memory with checkpointing: {protected / plain:.2f}, over {plain / 2**20:.0f} MiB")


def main() -> None:
    costs = {"time": print_times, "memory": print_memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("costs", nargs="+", choices=costs)
    parser.add_argument("--model", default="135M", help="135M, 360M, or with random weights tiny or 8B")
    parser.add_argument("--steps", type=int, default=JOB.steps)
    options = parser.parse_args()
    for cost in options.costs:
        costs[cost](options.model, options.steps)


if __name__ == "__main__":
    main()
