"""`layerkeep demo`"""

from functools import partial

from layerkeep.cli.notices import progress_bars
from layerkeep.cli.options import Device, JsonFlag
from layerkeep.cli.output import percent, print_json, print_table, stdout


def demo(device: Device = "auto", as_json: JsonFlag = False) -> None:
    """Measure a small network's layers, then learn a task sequence with and without protection. Offline."""
    from layerkeep.apps.research.runs.demo import CANDIDATES, RECIPE, profile_after_first_task, try_method

    profile = profile_after_first_task(device)
    if not as_json:
        stdout.print(
            f"One network learns {RECIPE.data.tasks} tasks in turn and never sees an old one again. "
            "Each task is the same handwritten digits, with the pixels shuffled in its own way.\n"
        )
        stdout.print("After task 1, the larger a layer's s, the more a change to it can cost:\n")
        stdout.print(f"{profile}\n", soft_wrap=True)
    with progress_bars() as show:
        outcomes = {name: try_method(name, device, partial(show, name)) for name in CANDIDATES}
    if as_json:
        methods = {
            name: outcome.results.document() | {"recipe": outcome.recipe.model_dump()}
            for name, outcome in outcomes.items()
        }
        print_json({"eigenvalues": dict(profile.eigenvalues), "kappa": profile.kappa, "methods": methods})
        return
    rows = []
    for name, outcome in outcomes.items():
        scores = outcome.results.test
        figures = scores.accuracy_matrix[-1][0], scores.average_accuracy, scores.forgetting
        rows.append((name, outcome.strength, *map(percent, figures)))
    stdout.print("\nTest accuracy after the last task (%)")
    print_table(("method", "strength", "task 1", "average", "forgetting"), rows, names=["method", "strength"])
    stdout.print(
        "EWC protects each weight alone, at the strength that did best on validation data. Its "
        "layer-adaptive form scales that by each layer's measured s. Keeper(model) protects each layer's "
        "whole curvature, with no tuning. This is one seed on a small data set, so small gaps mean little."
    )
