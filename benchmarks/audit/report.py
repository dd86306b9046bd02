"""Print the table of docs/results/audit.md: the verdict on each run, beside the old answers that it lost."""

import json
from pathlib import Path

from layerkeep.assessing.abilities.shares import Mark, abilities_in, totals_in


def main() -> None:
    print("| run | old answers lost | checks turned wrong | turned right | lost | verdict |")
    print("| --- " * 6 + "|")
    records = map(json.loads, Path(__file__).with_name("records.jsonl").read_text().splitlines())
    for record in sorted(records, key=lambda record: record["old_answers"][1] / record["old_answers"][0]):
        marks = [
            Mark(ability, "checks", before == "1", after == "1")
            for ability, both in record["checks"].items()
            for before, after in zip(*both, strict=True)
        ]
        total, (before, after) = totals_in(marks)["checks"], record["old_answers"]
        is_flagged = any(each.is_lost for each in (total, *abilities_in(marks).values()))
        print(
            f"| {record['model']} `{record['run']}` | {before - after} of {before} | {total.turned_wrong} | "
            f"{total.turned_right} | {total.lost:.0%} | {'flagged' if is_flagged else 'passed'} |"
        )


if __name__ == "__main__":
    main()
