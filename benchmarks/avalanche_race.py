"""The same Split-CIFAR-100 EWC job in layerkeep and in Avalanche, each at its own best strength.

Each run is a process of its own on one thread, timed from its start to its end. Both strengths are
searched in half decades on the validation data of seed 0. Delete runs/benchmarks to measure afresh.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from functools import partial

from accuracy import SEEDS, climb, print_leads, spread
from sequences import KEPT, ROOT, kept_at

RECIPE = str(ROOT / "recipes" / "reduced" / "cifar100-ewc.toml")
# Where each search starts. Avalanche squares a batch's gradient, so its strengths are larger.
STARTS = {"layerkeep": 30, "avalanche": 300}


def cpu_seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(library, seed, strength, options=()):
    with tempfile.TemporaryDirectory() as out:
        command = [str(ROOT / "benchmarks" / "avalanche_job.py"), RECIPE, str(seed), str(strength), *options]
        if library == "layerkeep":
            command = ["-m", "layerkeep", "run", RECIPE, "--out", out, "--device", "cpu", "--json"]
            command += ["--set", f"seed={seed}", "--set", f"protection.strength={strength}"]
        began, environment = cpu_seconds_of_children(), os.environ | {"OMP_NUM_THREADS": "1"}
        finished = subprocess.run([sys.executable, *command], env=environment, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)
    return json.loads(finished.stdout.splitlines()[-1] if library == "avalanche" else finished.stdout) | {
        "cpu_seconds": cpu_seconds_of_children() - began
    }


def timed_pair(strengths, options):
    return {name: timed(name, SEEDS[0], value, options)["cpu_seconds"] for name, value in strengths.items()}


def run(library, seed, strength):
    name = f"race-{library}-{seed}-{strength}.json"
    found = kept_at(KEPT / name, partial(timed, library, seed, strength))
    accuracy = 100 * found["validation"]["average_accuracy"]
    print(f"  {name[5:-5]}: validation {accuracy:.1f}, {found['cpu_seconds']:.0f} s", flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channels-last", action="store_true", help="Add Avalanche in our memory layout.")
    given = parser.parse_args()
    strengths = {
        library: climb(
            lambda value, library=library: run(library, 0, value)["validation"]["average_accuracy"], start
        )[1]
        for library, start in STARTS.items()
    }
    runs = {library: [] for library in STARTS}
    for seed in SEEDS:
        for library, strength in strengths.items():
            runs[library].append(run(library, seed, strength))
    accuracies = {name: [100 * each["average_accuracy"] for each in found] for name, found in runs.items()}
    seconds = {name: [each["cpu_seconds"] for each in found] for name, found in runs.items()}
    for name, strength in strengths.items():
        print(f"{name}, strength {strength}: accuracy {spread(accuracies[name])}, {spread(seconds[name])} s")
    print_leads("layerkeep", accuracies["layerkeep"], {"avalanche": accuracies["avalanche"]})
    ratios = [theirs / ours for ours, theirs in zip(*seconds.values(), strict=True)]
    print(f"Avalanche takes {statistics.geometric_mean(ratios):.2f} times as long.")
    print("By seed:", *(f"{ratio:.2f}" for ratio in ratios))
    if given.channels_last:
        # Both again, as only runs that follow each other can be compared on a shared machine.
        pair = partial(timed_pair, strengths, ["--channels-last"])
        ours, theirs = kept_at(KEPT / "race-channels-last.json", pair).values()
        print(f"With channels last, {theirs:.0f} s against {ours:.0f} s: {theirs / ours:.2f} times as long.")


if __name__ == "__main__":
    main()
