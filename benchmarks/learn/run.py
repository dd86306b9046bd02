"""Measure `layerkeep learn`, and print the tables. What records.jsonl holds is not measured again."""

import argparse
import functools
from functools import partial

import costs
import data_sets
import sequences
import torch
from fine_tuning import fine_tuned
from records import measure_once
from report import report

PARTS = ("sequences", "costs", "fine-tuning")


def measure(name: str, given: argparse.Namespace) -> None:
    data = functools.cache(partial(sequences.DataSet, name))
    once = partial(measure_once, data=name)
    if "sequences" in given.parts:
        once(lambda: sequences.nearest_means(data()), arm="nearest means")
        for count in (5, 20, 1):
            once(lambda count=count: sequences.learned(data(), count), arm="learn", updates=count)
        once(lambda: sequences.open_set(data()), arm="open set")
    if "costs" in given.parts and name in costs.SIZES:
        once(partial(costs.costs, name), arm="costs")
    if "fine-tuning" in given.parts:
        once(lambda: fine_tuned(data(), given.epochs), arm="fine-tuning", epochs=given.epochs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=data_sets.MODELS, default=list(data_sets.MODELS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:2])
    parser.add_argument("--epochs", type=int, default=2, help="Of full fine-tuning.")
    parser.add_argument("--validation", action="store_true", help="Only print 20 updates, without test data.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for each in arguments.data:
        if arguments.validation:
            print(each, sequences.learned(sequences.DataSet(each, validation=True), 20))
        else:
            measure(each, arguments)
    if not arguments.validation:
        report()
