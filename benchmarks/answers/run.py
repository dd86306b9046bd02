"""Tune a chat model, and score its generated answers on the new task and on its old abilities.

    python benchmarks/answers/run.py --data DIR --jobs facts style --methods base plain default --seeds 0 1 2
    python benchmarks/answers/run.py --data DIR --jobs facts+style facts+style+decline --methods plain default

DIR/language holds gzipped JSON Lines: known_facts/test (prompt, answer), ifeval/test (prompt,
instruction_id_list), instructions/train (messages) and e2e/{train,test} (prompt, completion).
Each run is a process of its own, and one that is in the records is skipped. Its adapter and its answers
are kept under runs/benchmarks/answers.
"""

import argparse
import itertools
import json
import multiprocessing
import time
from pathlib import Path

from questions import SPLITS

RECORDS = Path(__file__).with_name("records.jsonl")


def record(identity: dict, data: Path | None, records: Path) -> None:
    import packing
    import torch
    from answering import answers_to, is_right
    from jobs import JOBS
    from methods import Run
    from questions import old_abilities

    if not torch.accelerator.is_available():
        packing.install()
    run = Run(identity["model"], tuple(identity["job"].split("+")), identity["method"], identity["seed"])
    jobs = [JOBS[name](data, identity["split"]) for name in run.jobs]
    started = time.process_time()
    model, drift = run.perform(jobs)
    seconds = round(time.process_time() - started)

    questions = [*(each for job in jobs for each in job.questions), *old_abilities(data, identity["split"])]
    marks, transcript = {}, ""
    for question, answer in zip(questions, answers_to(model, run.tokenizer(), questions), strict=True):
        mark = int(is_right(question, answer))
        marks[question.group] = f"{marks.get(question.group, '')}{mark}"
        transcript += f"{mark} {question.group}: {question.prompt!r} -> {answer!r}\n"
    run.weights.with_suffix(f".{identity['split']}.txt").write_text(transcript, encoding="utf-8")
    with records.open("a") as file:
        print(json.dumps(identity | {"drift": drift, "seconds": seconds, "right": marks}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--data", type=Path, help="without it, only facts and decline run, on fewer questions"
    )
    parser.add_argument("--jobs", nargs="+", required=True)
    parser.add_argument("--methods", nargs="+", default=["base", "plain", "default"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--model", default="135M", help="135M, 360M, or with random weights tiny or 8B")
    parser.add_argument("--split", choices=SPLITS, default="test")
    parser.add_argument("--records", type=Path, default=RECORDS)
    options = parser.parse_args()
    options.records.parent.mkdir(parents=True, exist_ok=True)
    options.records.touch()
    for seed, job, method in itertools.product(options.seeds, options.jobs, options.methods):
        identity = {
            "model": options.model,
            "job": job,
            "method": method,
            "seed": seed,
            "split": options.split,
        }
        done = map(json.loads, options.records.read_text().splitlines())
        if not any(identity.items() <= each.items() for each in done):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(record, (identity, options.data, options.records))


if __name__ == "__main__":
    main()
