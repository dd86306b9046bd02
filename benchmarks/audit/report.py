"""Print the table of docs/results/audit.md: the verdict on each run, beside the old answers that it lost."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from layerkeep.assessing.abilities.shares import Mark, abilities_in, totals_in

HERE = Path(__file__).parent
OLD = ("everyday", "known facts", "arithmetic", "code", "instructions")


def read(files: Sequence[Path]) -> list[dict]:
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--answers", type=Path, nargs="+", default=[HERE.parent / "answers/records.jsonl"])
    right = {
        (each["model"], "{job} {method} {seed}".format(**each)): sum(
            each["right"][name].count("1") for name in OLD
        )
        for each in read(parser.parse_args().answers)
        if each["split"] == "test"
    }
    print("| run | old answers lost | checks turned wrong | turned right | lost | verdict |")
    print("| --- " * 6 + "|")
    for record in sorted(
        read([HERE / "records.jsonl"]), key=lambda each: right.get((each["model"], each["run"]), 0)
    ):
        marks = [
            Mark(ability, "checks", before == "1", after == "1")
            for ability, both in record["checks"].items()
            for before, after in zip(*both, strict=True)
        ]
        total = totals_in(marks)["checks"]
        lost = [name for name, each in abilities_in(marks).items() if each.is_lost]
        verdict = "flagged" if total.is_lost else f"flagged for {', '.join(lost)}" if lost else "passed"
        before, after = (right.get((record["model"], run)) for run in ("facts base 0", record["run"]))
        old = "not scored" if after is None else f"{before - after} of {before}"
        turns = f"{total.turned_wrong} | {total.turned_right} | {total.lost:.0%}"
        print(f"| `{record['run']}` | {old} | {turns} | {verdict} |")


if __name__ == "__main__":
    main()
