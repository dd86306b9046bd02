"""The records as tables: python benchmarks/kinds/report.py [test|validation]

The gain and the harm are measured from the base, beside plain tuning at the rate that did best on the new
task's validation data, over the seeds that both have.
"""

import json
import sys
from pathlib import Path
from statistics import fmean, stdev

Scores = dict[int, dict[str, float]]
"""By seed."""


def by_method(records: list[dict], job: str, split: str) -> dict[str, Scores]:
    found: dict[str, Scores] = {}
    for each in records:
        if (each["job"], each["split"]) == (job, split):
            found.setdefault(each["method"], {})[each["seed"]] = each["scores"]
    return found


def better_by(scores: Scores, base: dict[str, float], names: list[str], seeds: set[int]) -> float:
    """In points, summed over `names`."""
    signs = {name: -1 if "errors" in name else 1 for name in names}
    return fmean(
        sum(sign * (scores[seed][name] - base[name]) for name, sign in signs.items()) for seed in seeds
    )


def table(records: list[dict], job: str, split: str) -> str:
    methods, validated = by_method(records, job, split), by_method(records, job, "validation")
    base = methods["base"][0]
    new, *old = base
    rates = [method for method in validated if method.startswith("plain")]
    best = max(rates, key=lambda method: better_by(validated[method], base, [new], {0}))
    rows = [["method", "seeds", *base, "gain kept", "harm prevented"], ["---"] * (len(base) + 4)]
    for method, scores in sorted(methods.items()):
        columns = [[each[name] for each in scores.values()] for name in base]
        cells = [f"{fmean(each):.1f}" + (f" ± {stdev(each):.1f}" if each[1:] else "") for each in columns]
        shares, seeds = ["", ""], scores.keys() & methods[best].keys()
        gain, harm = (better_by(methods[best], base, names, seeds) for names in ([new], old))
        if method not in ("base", best) and gain > 0:
            shares[0] = f"{better_by(scores, base, [new], seeds) / gain:.0%}"
        if method not in ("base", best) and harm < 0:
            shares[1] = f"{1 - better_by(scores, base, old, seeds) / harm:.0%}"
        rows.append([f"`{method}`", str(len(scores)), *cells, *shares])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    wanted = sys.argv[1] if sys.argv[1:] else "test"
    lines = list(map(json.loads, Path(__file__).with_name("records.jsonl").read_text().splitlines()))
    for name in dict.fromkeys(each["job"] for each in lines if each["split"] == wanted):
        print(f"{name}\n\n{table(lines, name, wanted)}\n")
