"""Print the tables of docs/results/repair.md from the records of run.py."""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path

from layerkeep.repairing.front import Point, default_choice

RECORDS = Path(__file__).with_name("records.jsonl")


def table(*rows: list[str]) -> str:
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def of_kind(results: dict, kind: str) -> dict:
    return {case.split()[1]: result for case, result in results.items() if case.startswith(f"{kind} ")}


def audits(results: dict) -> Iterator[list[str]]:
    yield ["model", "task", "audit (95% interval)", "drift on real text", "ratio"]
    for name, found in of_kind(results, "audit").items():
        shown = "{:.2f} ({:.2f} to {:.2f})".format(found["drift"], *found["interval"])
        true = found["true_drift"]
        yield [name, found["sizes"]["task"], shown, f"{true:.2f}", f"{found['drift'] / true:.2f}"]


def classifier_fronts(results: dict) -> Iterator[list[str]]:
    """Each cell is the old and the new accuracy."""
    found = of_kind(results, "repair")
    # The choice follows from the front, so a change of its rule needs no new run.
    for result in found.values():
        front = [
            Point(*(point[key] for key in ("stage", "strength", "loss", "gain", "drift")))
            for point in result["front"]
        ]
        for point, recorded in zip(front, result["front"], strict=True):
            recorded["chosen"] = point is default_choice(front)
    yield ["result", *found]
    yield ["base", *(f"{100 * result['base_accuracy']:.1f} / 0" for result in found.values())]
    for points in zip(*(result["front"] + result["wise"] for result in found.values()), strict=True):
        if "scale" in (first := points[0]):
            label = f"WiSE-FT at {first['scale']:g}" + ", new rows kept" * first["keeps_new_rows"]
        else:
            label = first["stage"] + f" at {first['strength']:g}" * bool(first["strength"])
        cells = (f"{100 * point['old']:.1f} / {100 * point['new']:.1f}" for point in points)
        marked = zip(cells, points, strict=True)
        yield [label, *(f"**{cell}**" if point.get("chosen") else cell for cell, point in marked)]


def merges(results: dict) -> Iterator[list[str]]:
    yield ["method", "AG News", "DBpedia", "Yahoo", "Banking77", "mean"]
    for method, found in results.get("merge", {}).items():
        yield [method, *(f"{100 * each:.1f}" for each in (*found["test"], statistics.fmean(found["test"])))]


def costs(results: dict) -> Iterator[list[str]]:
    yield ["model", "a plain step (s)", "the solve, in steps", "the whole repair, in steps"]
    for name, result in of_kind(results, "repair").items():
        step = result["seconds"]["step"]
        yield [name, f"{step:.2f}", *(f"{result['seconds'][part] / step:.0f}" for part in ("solve", "whole"))]


def memory(results: dict) -> Iterator[list[str]]:
    yield ["weights", "peak resident memory (GiB)", "without the mapped checkpoints (GiB)"]
    if found := results.get("memory"):
        yield [
            f"{found['weights']:,}",
            f"{found['peak_gib']:.2f}",
            f"{found['without_mapped_files_gib']:.2f}",
        ]


if __name__ == "__main__":
    records = map(json.loads, RECORDS.read_text(encoding="utf-8").splitlines())
    latest = {record["case"]: record["result"] for record in records}
    for rows in (audits, classifier_fronts, merges, costs, memory):
        print(table(*rows(latest)), end="\n\n")
