"""Print the tables of docs/results/language-models.md from the records, and draw the README's figure."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from run import RECORDS
from scipy.stats import spearmanr

OLD = ("everyday", "known facts", "arithmetic", "code", "instructions")
DRAWS = 2000
TITLES = {"facts": "New facts", "style": "Answer in JSON", "decline": "Decline a topic", "skill": "A skill"}
BARS = {
    "base": ("before tuning", "#b0b7bf"),
    "plain": ("plain tuning", "#d9822b"),
    "default": ("with KeeperCallback()", "#2b6cb0"),
}

Runs = dict[int, dict]
"""By seed."""


def marks(runs: Runs, groups: tuple[str, ...] | list[str]) -> np.ndarray:
    """[seeds, questions]"""
    return np.array(
        [[int(mark) for group in groups for mark in run["right"].get(group, "")] for run in runs.values()]
    )


def resampled(right: np.ndarray) -> np.ndarray:
    """Its count, with seeds and questions drawn again. Every run meets the same draws of questions."""
    questions = np.random.default_rng(0).integers(right.shape[1], size=(DRAWS, 1, right.shape[1]))
    seeds = np.random.default_rng(1).integers(len(right), size=(DRAWS, len(right), 1))
    return right[seeds, questions].mean(1).sum(1)


def count(right: np.ndarray) -> float:
    return float(right.mean(0).sum())


def share(part: np.ndarray, whole: np.ndarray) -> str:
    """Of their counts, with a 95% interval."""
    low, high = np.percentile(resampled(part) / resampled(whole).clip(min=1), [2.5, 97.5])
    return f"{count(part) / max(1, count(whole)):.0%} ({100 * low:.0f} to {100 * high:.0f})"


def row(job: str, method: str, runs: Runs, plain: Runs, base: np.ndarray) -> list[str]:
    new, old = [marks(runs, [name]) for name in job.split("+")], marks(runs, OLD)
    cells = [
        job,
        f"`{method}`",
        str(len(runs)),
        ", ".join(f"{count(each):.3g} of {each.shape[1]}" for each in new),
        f"{count(old):.3g}",
    ]
    if method in ("base", "plain") or not runs.keys() <= plain.keys():
        return [*cells, "", "", ""]
    plain = {seed: plain[seed] for seed in runs}
    worst = marks(plain, OLD)
    lost = base * (1 - worst)
    learned = share(*(marks(each, job.split("+")) for each in (runs, plain)))
    return [*cells, learned, share(old - worst, base - worst), share(old * lost, lost)]


def _with_the_defaults_seeds(found: dict[tuple[str, str], Runs], job: str, method: str) -> Runs:
    runs = found[job, method]
    return runs if method == "base" else {seed: runs[seed] for seed in found[job, "default"]}


def draw(found: dict[tuple[str, str], Runs], base: np.ndarray, path: Path) -> None:
    jobs = [job for job in TITLES if (job, "default") in found]
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.4), sharey=True, layout="constrained")
    for axis, title in zip(axes, ("The new task, on unseen inputs", "The old questions"), strict=True):
        for place, (method, (label, colour)) in enumerate(BARS.items()):
            runs = {job: _with_the_defaults_seeds(found, job, method) for job in jobs}
            if axis is axes[0]:
                right = [marks(runs[job], [job]) for job in jobs]
            else:
                right = [base if method == "base" else marks(runs[job], OLD) for job in jobs]
            heights = [100 * each.mean() for each in right]
            bars = axis.bar(
                np.arange(len(jobs)) + 0.27 * (place - 1), heights, 0.25, label=label, color=colour
            )
            axis.bar_label(bars, fmt="%.0f", fontsize=8)
        axis.set(
            title=title, xticks=range(len(jobs)), xticklabels=[TITLES[job] for job in jobs], ylim=(0, 108)
        )
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("right answers (%)")
    axes[1].legend(frameon=False)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--records", type=Path, default=RECORDS)
    options = parser.parse_args()
    by_model: dict[str, dict[tuple[str, str], Runs]] = defaultdict(lambda: defaultdict(dict))
    for record in map(json.loads, options.records.read_text().splitlines()):
        if record["split"] == "test":
            by_model[record["model"]][record["job"], record["method"]][record["seed"]] = record
    for model, found in by_model.items():
        base = marks(found["facts", "base"], OLD)
        print(f"\n{model}: the base gets {count(base):.0f} of {base.shape[1]} old answers right.\n")
        print(
            "| job | method | seeds | new | old | new, beside plain | old, made up | lost answers kept |\n"
            + "| --- " * 8
            + "|"
        )
        for (job, method), runs in sorted(found.items()):
            print("| " + " | ".join(row(job, method, runs, found.get((job, "plain"), {}), base)) + " |")
        measured = [run for runs in found.values() for run in runs.values() if "near_drift" in run]
        if len(measured) > 2:
            old = marks(dict(enumerate(measured)), OLD)
            for name, lost in (("turned wrong", base * (1 - old)), ("fewer", base - old)):
                rank = spearmanr([run["near_drift"] for run in measured], lost.sum(1)).statistic
                print(f"\nDrift against answers {name}, over {len(measured)} runs: Spearman {rank:.2f}")
        if options.plot and model == "135M":
            draw(found, base, options.plot)


if __name__ == "__main__":
    main()
