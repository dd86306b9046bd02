"""The reduced class-incremental recipes, and what alignment adds to SLCA and TUNA.

Training does not depend on alignment, so one run also gives the accuracy of the heads as they were trained.
"""

import argparse
import copy
import time
from functools import partial
from typing import Any

import torch
from sequences import kept, reduced

from layerkeep.apps.research.methods.alignment import AligningMethod
from layerkeep.apps.research.runs.experiment import Experiment
from layerkeep.apps.research.runs.recipe import Recipe

RECIPES = ("nearest-mean", "learn", "slca", "tuna", "class-finetune")


def measure(recipe: Recipe) -> dict[str, Any]:
    start = time.process_time()
    experiment = Experiment(recipe)
    method, heads, as_trained = experiment.method, experiment.model.heads, []
    finish = method.finish

    def keep_head_and_finish(task: int, seed: int) -> None:
        as_trained.append(copy.deepcopy(heads[task].state_dict()))
        finish(task, seed)

    method.finish = keep_head_and_finish
    while not experiment.finished:
        experiment.advance()
    document = experiment.results().document() | {"cpu_seconds": time.process_time() - start}
    if isinstance(method, AligningMethod):
        for head, state in zip(getattr(method, "aligned", heads), as_trained, strict=True):
            head.load_state_dict(state)
        tasks = experiment.stream.tasks
        found = [
            experiment.engine.outputs(partial(method.scores, 0, len(tasks)), each.test) for each in tasks
        ]
        right = torch.cat([scores.argmax(1) == labels for scores, labels in found])
        document["unaligned"] = right.double().mean().item()
    return document


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.recipes:
        recipe = reduced(name, {"seed": arguments.seed})
        run = kept(recipe, partial(measure, recipe), "-classes")
        unaligned = f"{100 * run['unaligned']:.1f}" if "unaligned" in run else "-"
        print(
            f"{name:16} last {100 * run['last_accuracy']:.1f}   incremental "
            f"{100 * run['incremental_accuracy']:.1f}   last without alignment {unaligned}   "
            f"{run['cpu_seconds'] / 60:.1f} CPU minutes",
            flush=True,
        )


if __name__ == "__main__":
    main()
