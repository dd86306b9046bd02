"""Audit, repair and merge real fine-tunings. Recorded cases are skipped, and report.py prints them all.

    python benchmarks/repair/run.py --data DIR [--cases NAME...] [--again]

DIR holds language/ as benchmarks/language/texts.py describes it, cifar100/{train*,test}.parquet, and
{train,test}.csv.gz with the columns text and label in text5/{ag_news,dbpedia,yahoo} and banking77.
"""

import argparse
import json
from pathlib import Path

import classifiers
import language_models
import merges
import torch
import transformers
import whole_memory

RECORDS = Path(__file__).with_name("records.jsonl")

CASES = {
    # The pilots are scored on validation data, and choose the defaults.
    "pilot minilm": lambda data: classifiers.repair("minilm", data, "validation"),
    "pilot resnet18": lambda data: classifiers.repair("resnet18", data, "validation"),
    "audit pythia-14m": lambda data: language_models.audit("pythia-14m", data / "language"),
    "audit pythia-70m": lambda data: language_models.audit("pythia-70m", data / "language"),
    "audit distilgpt2": lambda data: language_models.audit("distilgpt2", data / "language"),
    "repair resnet18": lambda data: classifiers.repair("resnet18", data),
    "repair minilm": lambda data: classifiers.repair("minilm", data),
    "merge": merges.merge,
    "memory": lambda _: whole_memory.measure(),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--again", action="store_true", help="Also run cases that are recorded.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    lines = RECORDS.read_text(encoding="utf-8").splitlines() if RECORDS.exists() else []
    recorded = {json.loads(line)["case"] for line in lines}
    for case in arguments.cases:
        if arguments.again or case not in recorded:
            record = {"case": case, "result": CASES[case](arguments.data)}
            with RECORDS.open("a", encoding="utf-8") as file:
                file.write(f"{json.dumps(record)}\n")
            print(f"Recorded {case}.")


if __name__ == "__main__":
    main()
