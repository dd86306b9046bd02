"""The forecast and the budget against the KL divergence measured on the old tasks' validation data."""

import argparse
import copy
import itertools
from collections.abc import Iterator

import torch
from sequences import after_first_task

from layerkeep.apps.research.runs.arguments import build_optimizer
from layerkeep.apps.research.runs.experiment import Experiment

NETWORKS = {"cnn": "cifar100-keeper", "mlp": "permuted-mnist-sgd", "mlp-adam": "permuted-mnist-adam"}
DRIFTS = (0.01, 0.5)
BUDGETS = (0.01, 0.05, 0.2, 1000)
CHECKED_STEPS = (2, 4, 8, 16, 32, 64, 128)
OLD_BATCHES = 16


class Boundary:
    """The moment between two tasks, from which the next one can be tried several times."""

    def __init__(self, experiment: Experiment, learned: int) -> None:
        self.experiment, self.keeper, self.learned = experiment, experiment.keeper, learned
        self.weights, self.state = copy.deepcopy(experiment.model.state_dict()), self.keeper.state_dict()
        self.before = self.old_predictions()

    def rewind(self) -> None:
        self.experiment.model.load_state_dict(self.weights)
        self.keeper.load_state_dict(self.state)

    @torch.no_grad()
    def old_predictions(self) -> torch.Tensor:
        experiment = self.experiment
        return torch.cat(
            [
                experiment.model(inputs, experiment.stream.heads(task)).log_softmax(1)
                for task in range(self.learned)
                for inputs, _ in itertools.islice(
                    experiment.batches(experiment.stream.tasks[task].validation), OLD_BATCHES
                )
            ]
        )

    def drift(self) -> float:
        return (self.before.exp() * (self.before - self.old_predictions())).sum(1).mean().item()

    def ratios(self, strength: float | None) -> Iterator[tuple[float, float]]:
        """The measured drift, and the forecast over it, while the next task is learned."""
        self.rewind()
        self.keeper.strength = strength
        experiment, settings = self.experiment, self.experiment.recipe.training
        samples = experiment.method.samples(self.learned)
        optimizer = build_optimizer(
            experiment.method.prepare(self.learned, experiment.recipe.backbone_lr), settings
        )
        plan = experiment.method.batch_indices(self.learned, experiment.recipe.seed)
        batches = (samples.batch(indices, experiment.device) for indices in plan)
        with self.keeper.attach(optimizer):
            for step, batch in enumerate(itertools.islice(batches, CHECKED_STEPS[-1]), start=1):
                optimizer.zero_grad()
                experiment.method.loss(self.learned, batch).backward()
                optimizer.step()
                if step in CHECKED_STEPS:
                    drift = self.drift()
                    yield drift, self.keeper.forecast().total / drift
                    if drift > DRIFTS[1]:
                        return

    def learn(self, budget: float | None) -> tuple[float, float, float]:
        """The drift, its forecast and the new task's test accuracy under a budget, or with no protection."""
        self.rewind()
        experiment = self.experiment
        self.keeper.strength = 0
        self.keeper.budget = budget
        experiment.train(self.learned)
        heads, test = experiment.stream.heads(self.learned), experiment.stream.tasks[self.learned].test
        with torch.no_grad():
            right = sum(
                (experiment.model(x, heads).argmax(1) == y).sum().item() for x, y in experiment.batches(test)
            )
        return self.drift(), self.keeper.forecast().total, 100 * right / len(test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[6, 7, 8])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    points, overruns = [], []
    for seed in arguments.seeds:
        experiment = after_first_task(NETWORKS[arguments.network], {"seed": seed})
        # Each seed is tried after another number of tasks.
        learned = 1 + 2 * (seed % 3)
        for task in range(learned):
            if task:
                experiment.train(task)
            experiment.consolidate(task)
        boundary = Boundary(experiment, learned)
        print(f"seed {seed}, after task {learned}")
        for label, strength in (("no protection", 0), ("default strength", None)):
            found = [point for point in boundary.ratios(strength) if DRIFTS[0] <= point[0] <= DRIFTS[1]]
            points += found
            print(
                f"  {label}, drift (forecast over it):",
                *(f"{drift:.3f} ({ratio:.2f})" for drift, ratio in found),
            )
        for budget in (*BUDGETS, None):
            drift, forecast, accuracy = boundary.learn(budget)
            overruns += [drift / budget] if budget else []
            print(
                f"  budget {budget}: drift {drift:.3f} ({forecast / drift:.2f}), new task {accuracy:.1f}",
                flush=True,
            )
    drifts, ratios = zip(*points, strict=True)
    print(f"{len(points)} drifts from {min(drifts):.3f} to {max(drifts):.3f} nats")
    print(f"forecast over measured drift: {min(ratios):.2f} to {max(ratios):.2f}")
    print(f"measured drift over budget: at most {max(overruns):.2f}")


if __name__ == "__main__":
    main()
