"""Add to each recorded run the drift that the default's callback would have logged for its weights.

    python benchmarks/answers/drift.py

It needs the adapters, and the default's Keeper of the same job and seed, that run.py has kept.
"""

import json
from dataclasses import replace

import packing
from methods import Run
from run import RECORDS

import layerkeep as lk


def main() -> None:
    packing.install()
    records = [json.loads(line) for line in RECORDS.read_text().splitlines()]
    for record in records:
        run = Run(record["model"], (record["job"],), record["method"], record["seed"])
        state = replace(run, method="default").weights.with_suffix(".keeper")
        is_due = "near_drift" not in record and "+" not in record["job"] and record["method"] != "base"
        if is_due and state.exists() and run.weights.exists():
            record["near_drift"] = lk.Keeper.load(state, run.end()).forecast().total
            RECORDS.write_text("".join(json.dumps(each) + "\n" for each in records))


if __name__ == "__main__":
    main()
