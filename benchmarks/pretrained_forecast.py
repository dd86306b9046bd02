"""The forecast of a pretrained classifier against the KL divergence on the old task's test data.

LAYERKEEP_DATA names the folder that holds pacs, text5 and banking77.
"""

import argparse
import copy
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from pretrained_pairs import Batches, Pair, load_pair
from safetensors.torch import load_file, save_file
from sequences import KEPT, kept_at
from torch import nn
from torch.nn import functional

import layerkeep as lk
from layerkeep.system.devices import keep_freed_memory
from layerkeep.system.files import atomic_write


class Case(NamedTuple):
    old: str
    new: str
    backbone_lr: float
    head_lr: float
    epochs: int


CASES = {
    "banking": Case("banking-0", "banking-1", 1e-4, 5e-3, 4),
    "cartoon": Case("cartoon", "photo", 5e-4, 5e-3, 4),
    "dbpedia": Case("dbpedia", "amazon", 2e-4, 2e-3, 3),
    "sketch": Case("sketch", "art", 2e-4, 2e-3, 6),
}
ARMS = {"no protection": (0, (1, 2, 4, 8, 16)), "default strength": (None, (3, 8, 20))}
"""The strength, and the steps after which the drift is measured."""
DRIFTS = (0.02, 1.0)


def adamw(model: nn.Module, case: Case) -> torch.optim.Optimizer:
    groups = [
        {"params": model.backbone.parameters(), "lr": case.backbone_lr},
        {"params": model.heads.parameters(), "lr": case.head_lr},
    ]
    return torch.optim.AdamW(groups, fused=True)


def steps(model: nn.Module, optimizer: torch.optim.Optimizer, data: Batches, new: bool) -> Iterator[int]:
    for step, (inputs, labels) in enumerate(itertools.cycle(data), start=1):
        model.train()
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs, new), labels).backward()
        optimizer.step()
        yield step


def after_old_task(name: str, seed: int) -> Pair:
    case, path = CASES[name], KEPT / f"pretrained-forecast-{name}-{seed}.safetensors"
    pair = load_pair(case.old, case.new, seed)
    if not path.exists():
        for step in steps(pair.model, adamw(pair.model, case), pair.old.train, new=False):
            if step == case.epochs * len(pair.old.train):
                break
        with atomic_write(path) as temporary:
            save_file(pair.model.state_dict(), temporary)
    pair.model.load_state_dict(load_file(path))
    return pair


@torch.no_grad()
def predictions(model: nn.Module, data: Batches) -> torch.Tensor:
    model.eval()
    return torch.cat([model(inputs) for inputs, _ in data]).log_softmax(1)


def measure(name: str, seed: int, probes: bool) -> dict[str, Any]:
    """For each arm, pairs of the true drift and the forecast."""
    model, old, new = after_old_task(name, seed)
    keeper = lk.Keeper(model)
    keeper.consolidate(old.train, seed=seed, **({"probes": old.validation} if probes else {}))
    weights, state = copy.deepcopy(model.state_dict()), keeper.state_dict()
    before, found = predictions(model, old.test), {arm: [] for arm in ARMS}
    for arm, (strength, checked) in ARMS.items():
        model.load_state_dict(weights)
        keeper.load_state_dict(state)
        keeper.strength = strength
        torch.manual_seed(seed)
        with keeper.attach(optimizer := adamw(model, CASES[name])):
            for step in itertools.islice(steps(model, optimizer, new.train, new=True), checked[-1]):
                if step in checked:
                    drift = (before.exp() * (before - predictions(model, old.test))).sum(1).mean().item()
                    forecast = keeper.forecast()
                    if probes and not forecast.measured:
                        raise SystemExit("The forecast was not measured, though it was given probes.")
                    found[arm].append((drift, forecast.total))
    keeper.close()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[2])
    parser.add_argument("--probes", action="store_true", help="give the validation data as probes")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    ratios, target = [], 2 if arguments.probes else 3
    for seed, name in itertools.product(arguments.seeds, arguments.cases):
        path = KEPT / f"pretrained-forecast-{name}-{seed}{'-probes' * arguments.probes}.json"
        found = kept_at(path, partial(measure, name, seed, arguments.probes))
        print(f"{CASES[name].old}, then {CASES[name].new}, seed {seed}: drift (forecast over it)")
        for arm, points in found.items():
            print(f"  {arm}:", *(f"{drift:.3f} ({total / drift:.2f})" for drift, total in points), flush=True)
            ratios += [total / drift for drift, total in points if DRIFTS[0] <= drift <= DRIFTS[1]]
    within = sum(1 / target <= ratio <= target for ratio in ratios)
    print(f"{len(ratios)} drifts from {DRIFTS[0]} to {DRIFTS[1]} nats, {within} within a factor of {target}")
    if ratios:
        print(f"forecast over drift: {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
