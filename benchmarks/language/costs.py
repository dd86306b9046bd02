"""What protection costs beside plain training: the time of a step, peak memory, and the preparation.

Both arms take the usual step, `model(**batch).loss` with all its logits, on one thread.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from settings import PYTHIA_70M, Setting
from texts import Batch, Texts
from tuning import adamw, descend, load_model, make_trainable, timed

import layerkeep as lk

WARM_UP_STEPS = 2


class Arm:
    def __init__(self, options: argparse.Namespace, is_protected: bool) -> None:
        torch.set_num_threads(1)
        transformers.logging.disable_progress_bar()
        setting = Setting("e2e", PYTHIA_70M, "e2e", 64, 1e-3)
        tokenizer = transformers.AutoTokenizer.from_pretrained(setting.model)
        texts = Texts(options.data, setting, tokenizer)
        self.batches = texts.batches(0, WARM_UP_STEPS + options.steps, options.batch)
        self.model = make_trainable(load_model(setting), setting, seed=0)
        self.optimizer = adamw(self.model, setting.first_rate)
        self.preparation: dict[str, float] = {}
        if is_protected:
            with timed(self.preparation, "generating"):
                old = lk.self_generated(self.model, tokenizer, near=self.batches)
            with timed(self.preparation, "consolidating"):
                self.keeper = lk.Keeper(self.model)
                self.keeper.consolidate(old)
            self.keeper.attach(self.optimizer)
        self.model.train()

    def step_seconds(self, batch: Batch) -> float:
        start = time.process_time()
        descend(self.optimizer, self.model(**batch, use_cache=False).loss)
        return time.process_time() - start


def print_times(options: argparse.Namespace) -> None:
    """The arms take turns, so that a change in the machine's speed meets both."""
    plain, protected = Arm(options, is_protected=False), Arm(options, is_protected=True)
    pairs = [(plain.step_seconds(batch), protected.step_seconds(batch)) for batch in plain.batches]
    # Means, since a median would hide work that is done only every few steps.
    plain_step, protected_step = map(statistics.mean, zip(*pairs[WARM_UP_STEPS:], strict=True))
    ratio = protected_step / plain_step
    print(f"step: plain {plain_step:.3f} s, protected {protected_step:.3f} s, ratio {ratio:.2f}")
    for name, seconds in (protected.preparation | {"together": sum(protected.preparation.values())}).items():
        print(f"{name}: {seconds:.1f} s, or {seconds / plain_step:.0f} plain steps")


def peak_mebibytes(options: argparse.Namespace, is_protected: bool) -> float:
    """The process's largest resident size, preparation included, as Linux reports it."""
    arm = Arm(options, is_protected)
    for batch in arm.batches:
        arm.step_seconds(batch)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def print_memory(options: argparse.Namespace) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        plain, protected = pool.map(peak_mebibytes, (options, options), (False, True))
    print(f"peak memory: plain {plain:.0f} MiB, protected {protected:.0f} MiB, ratio {protected / plain:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cost", choices=["time", "memory"])
    parser.add_argument("--data", type=Path, required=True, help="as texts.py describes it")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    {"time": print_times, "memory": print_memory}[options.cost](options)


if __name__ == "__main__":
    main()
