"""`Keeper(model)` with no arguments against tuned diagonal EWC.

EWC's α and strength are chosen on the validation data of seed 0. Every arm is then reported on the test
data of three seeds, or of `--seeds`. Delete runs/benchmarks to measure afresh.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import torch
from sequences import finished

SEEDS = (0, 1, 2)
STRENGTHS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000)
# For each α, the strength at which its search starts.
SEQUENCES = {
    "cifar100": ("cifar100-keeper", {1: 30, 2: 100, 0.5: 3}),
    "permuted-sgd": ("permuted-mnist-sgd", {1: 30, 2: 100}),
    "permuted-adam": ("permuted-mnist-adam", {1: 100, 2: 100}),
    "pacs": ("pacs-keeper", {1: 100, 1.5: 300}),
    "text": ("text-keeper", {1: 3000}),
}


def ewc(alpha: float, strength: float) -> dict[str, Any]:
    schedule = {"name": "geometric", "alpha": alpha}
    return {"protection": {"importance": "fisher", "strength": strength, "schedule": schedule}}


def climb(score: Callable[[float], float], start: float) -> tuple[float, float]:
    """The best score and its strength, from a climb that ends with both neighbours worse."""
    scores: dict[int, float] = {}
    best = STRENGTHS.index(start)
    while untried := [i for i in (best, best - 1, best + 1) if 0 <= i < len(STRENGTHS) and i not in scores]:
        scores[untried[0]] = score(STRENGTHS[untried[0]])
        best = max(scores, key=scores.__getitem__)
    return scores[best], STRENGTHS[best]


def tune(recipe: str, alpha: float, start: float) -> tuple[float, float]:
    def validation_accuracy(strength: float) -> float:
        accuracy = finished(recipe, ewc(alpha, strength))["validation"]["average_accuracy"]
        print(f"  search: α = {alpha:g}, strength {strength:g}: {100 * accuracy:.1f}", flush=True)
        return accuracy

    return climb(validation_accuracy, start)


def report(label: str, recipe: str, overrides: dict[str, Any], seeds: list[int]) -> list[float]:
    runs = [finished(recipe, overrides | {"seed": seed}) for seed in seeds]
    tests = [run.get("test", run) for run in runs]
    accuracies = [100 * test["average_accuracy"] for test in tests]
    forgetting = [100 * test["forgetting"] for test in tests if test["forgetting"] is not None]
    print(f"{label:38} accuracy {spread(accuracies)}   forgetting {spread(forgetting)}", flush=True)
    if overrides == {} and (drifts := [pair for run in runs for pair in run.get("drifts", ())]):
        measured, ratios = [pair[1] for pair in drifts], [pair[0] / pair[1] for pair in drifts]
        print(
            f"  at {len(drifts)} task ends, drift {min(measured):.3f} to {max(measured):.3f} nats; forecast "
            f"over it {min(ratios):.2f} to {max(ratios):.2f}, median {statistics.median(ratios):.2f}"
        )
    return accuracies


def spread(values: list[float]) -> str:
    if len(values) == 1:
        return f"{values[0]:.1f}"
    return f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}" if values else "-"


def print_leads(name: str, ours: list[float] | None, others: dict[str, list[float]]) -> None:
    for label, theirs in others.items() if ours else ():
        gaps = [our - their for our, their in zip(ours, theirs, strict=True)]
        print(f"{name} minus {label}, paired by seed: {spread(gaps)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequence", choices=SEQUENCES)
    parser.add_argument("--arms", nargs="+", choices=["ewc", "keeper", "finetune", "frozen", "joint"])
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    recipe, starts = SEQUENCES[arguments.sequence]
    baselines = ["finetune", "frozen", "joint"] if arguments.sequence == "cifar100" else ["finetune"]
    accuracies = {}
    for arm in arguments.arms or ["ewc", "keeper", *baselines]:
        if arm == "ewc":
            (_, strength), alpha = max((tune(recipe, alpha, start), alpha) for alpha, start in starts.items())
            accuracies[arm] = report(
                f"diagonal EWC, α = {alpha:g}, strength {strength:g}",
                recipe,
                ewc(alpha, strength),
                arguments.seeds,
            )
        elif arm == "keeper":
            accuracies[arm] = report("Keeper(model)", recipe, {}, arguments.seeds)
        else:
            accuracies[arm] = report(arm, recipe, {"protection": None, "method.name": arm}, arguments.seeds)
    keeper = accuracies.pop("keeper", None)
    print_leads("Keeper(model)", keeper, accuracies)


if __name__ == "__main__":
    main()
