"""A recipe's EWC job in Avalanche, for avalanche_race.py, which starts it as a process of its own.

The data, its splits, the network and its first weights are layerkeep's. The loop, the loaders, the
importances, the penalty and the evaluation are Avalanche's, set up to be as fast as it allows.
"""

import argparse
import json
import math
import statistics

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.scenarios.task_aware import task_incremental_benchmark
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import MultiTaskModule
from avalanche.training import EWC
from avalanche.training.plugins import EvaluationPlugin
from torch.utils.data import TensorDataset

from layerkeep.apps.research.runs.experiment import Experiment
from layerkeep.apps.research.runs.recipe_file import load_recipe


class HeadPerTask(MultiTaskModule):
    def __init__(self, classifier, channels_last):
        super().__init__()
        self.classifier = classifier
        self.layout = torch.channels_last if channels_last else torch.contiguous_format

    def adaptation(self, experience):
        """All heads are there from the start."""

    def forward(self, inputs, task_labels):
        """A batch is of one task, so this spares Avalanche its sorting by task."""
        return self.classifier(inputs.contiguous(memory_format=self.layout), [int(task_labels[0])])


class CosineRate(SupervisedPlugin):
    def __init__(self, lr):
        super().__init__()
        self.lr, self.steps = lr, 0

    def before_training_iteration(self, strategy, **_):
        length = strategy.train_epochs * len(strategy.dataloader)
        for group in strategy.optimizer.param_groups:
            group["lr"] = self.lr * (1 + math.cos(math.pi * strategy.clock.train_exp_iterations / length)) / 2
        self.steps += 1


def as_tensors(samples):
    """Standardised beforehand, so that Avalanche runs no transform."""
    inputs, labels = samples.batch(torch.arange(len(samples)), torch.device("cpu"))
    dataset = TensorDataset(inputs.contiguous(), labels)
    dataset.targets = labels.tolist()
    return as_classification_dataset(dataset)


def train(recipe, ewc_lambda, mode, channels_last):
    ours, settings = Experiment(recipe, device="cpu"), recipe.training
    splits = {
        split: [as_tensors(getattr(task, split)) for task in ours.stream.tasks]
        for split in ("train", "validation", "test")
    }
    streams = task_incremental_benchmark(benchmark_from_datasets(**splits)).streams
    model, rate = HeadPerTask(ours.model, channels_last), CosineRate(settings.lr)
    torch.manual_seed(recipe.seed)
    strategy = EWC(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), settings.lr, momentum=settings.momentum),
        criterion=torch.nn.CrossEntropyLoss(),
        ewc_lambda=ewc_lambda,
        mode=mode,
        decay_factor=1.0 if mode == "online" else None,
        train_mb_size=settings.batch_size,
        eval_mb_size=settings.batch_size,
        plugins=[rate],
        evaluator=EvaluationPlugin(accuracy_metrics(experience=True), loggers=[], collect_all=False),
    )
    accuracies = {}
    for task, experience in enumerate(streams["train"]):
        strategy.train_epochs = settings.epochs if task else settings.first_epochs
        strategy.train(experience, drop_last=True, reset_optimizer_state=True)
        for split in ("validation", "test"):
            metrics = strategy.eval(streams[split][: task + 1])
            accuracies[split] = statistics.mean(v for key, v in metrics.items() if f"/{split}_stream/" in key)
    validation = {"average_accuracy": accuracies["validation"]}
    return {"average_accuracy": accuracies["test"], "validation": validation, "steps": rate.steps}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("seed", type=int)
    parser.add_argument("ewc_lambda", type=float)
    parser.add_argument("--mode", choices=("online", "separate"), default="online")
    parser.add_argument("--channels-last", action="store_true")
    given = parser.parse_args()
    recipe = load_recipe(given.recipe, {"seed": given.seed, "protection": None})
    print(json.dumps(train(recipe, given.ewc_lambda, given.mode, given.channels_last)))
