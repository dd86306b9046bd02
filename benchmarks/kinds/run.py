"""Tune an encoder-decoder, an embedder or a speech model, and score it on the new task and on old ones.

    python benchmarks/kinds/run.py --data DIR --job t5 --methods base plain:1e-3 default:1e-3 wise:1e-3:0.7

A method is `plain:RATE`, `default:RATE` for the bare callback, `default:RATE:STRENGTH`, or `wise:RATE:SHARE`
for that share of plain tuning's update. DIR holds language/{e2e,multi30k,known_facts}, text5/{ag_news,yelp},
banking77, retrieval/{stsb,cranfield} and an4. The speech job needs the program flite. A run that is in the
records is skipped. Weights and answers are kept under runs/benchmarks/kinds.
"""

import argparse
import importlib
import itertools
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from job import RUNS, SPLITS, Job
from safetensors.torch import load_model, save_model

from layerkeep.integrations.transformers import KeeperCallback

RECORDS = Path(__file__).with_name("records.jsonl")
JOBS = {
    "t5": "text_to_text.TextToText",
    "t5-backwards": "text_to_text.Backwards",
    "minilm": "retriever.Retriever",
    "whisper": "speech.Speech",
}
QUIET = {
    "use_cpu": True,
    "report_to": [],
    "disable_tqdm": True,
    "save_strategy": "no",
    "logging_strategy": "no",
}


def tuned(job: Job, method: str, seed: int, folder: Path) -> tuple[Any, dict[str, float]]:
    """The model, and what its tuning logged and took."""
    name, *numbers = method.split(":")
    model = job.model()
    if name == "base":
        return model.eval(), {}
    if name == "wise":
        plain, notes = tuned(job, f"plain:{numbers[0]}", seed, folder)
        for own, other in zip(model.parameters(), plain.parameters(), strict=True):
            own.data = own.data.lerp(other.data, float(numbers[1]))
        return model.eval(), notes
    weights, log = (folder / f"{method}-{seed}.{ending}" for ending in ("safetensors", "json"))
    if not log.exists():
        options = {"strength": float(numbers[1])} if numbers[1:] else {}
        callbacks, started = {"plain": [], "default": [KeeperCallback(**options)]}[name], time.process_time()
        with tempfile.TemporaryDirectory() as output:
            arguments = {"output_dir": output, "learning_rate": float(numbers[0]), "seed": seed, **QUIET}
            trainer = job.trainer(model, arguments, callbacks)
            trainer.train()
        notes = {
            "seconds": round(time.process_time() - started),
            "drift": trainer.state.log_history[-1].get("drift"),
        }
        save_model(model, str(weights))
        log.write_text(json.dumps(notes))
    load_model(model, weights)
    return model.eval(), json.loads(log.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--job", choices=JOBS, required=True)
    parser.add_argument("--methods", nargs="+", required=True)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--split", choices=SPLITS, default="test")
    parser.add_argument("--records", type=Path, default=RECORDS)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    module, name = JOBS[options.job].split(".")
    job, folder = getattr(importlib.import_module(module), name)(options.data), RUNS / options.job
    folder.mkdir(parents=True, exist_ok=True)
    options.records.touch()
    for seed, method in itertools.product(options.seeds, options.methods):
        identity = {"job": options.job, "method": method, "seed": seed, "split": options.split}
        if any(
            identity.items() <= json.loads(line).items() for line in options.records.read_text().splitlines()
        ):
            continue
        model, notes = tuned(job, method, seed, folder)
        with torch.no_grad():
            scores, answers = job.scores(model, options.split)
        (folder / f"{method}-{seed}.{options.split}.txt").write_text("\n".join(answers), encoding="utf-8")
        record = json.dumps(
            identity | notes | {"scores": {key: round(float(each), 2) for key, each in scores.items()}}
        )
        with options.records.open("a") as file:
            print(record, file=file)
        print(record, flush=True)


if __name__ == "__main__":
    main()
