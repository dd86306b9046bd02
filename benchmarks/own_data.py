"""`layerkeep learn` with its defaults, against frozen backbones and plain fine-tuning.

The accuracy is over all classes and styles after the last update. Fine-tuning's rate is chosen on
validation data. Delete runs/benchmarks to measure afresh.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from accuracy import SEEDS, spread
from own_sequences import Sequence, write_sequence
from sequences import KEPT, kept_at
from torch import Tensor, nn
from torch.nn import functional

import layerkeep as lk
from layerkeep.data.examples import read_examples
from layerkeep.methods.engine import Engine
from layerkeep.model_folder.changes import learn_into
from layerkeep.model_folder.origin import Start
from layerkeep.models.named_classifier import NamedClassifier
from layerkeep.models.starting import open_classifier
from layerkeep.updates.lessons import ExampleSamples, numbered
from layerkeep.updates.settings import Settings

ENGINE = Engine(torch.device("cpu"), 16)
VALIDATION_SEED = 101
FINE_TUNING_RATES = (1e-5, 1e-4)
FINE_TUNING_EPOCHS = 2


def accuracy_of(scores_of: Callable[[Tensor], Tensor], samples: ExampleSamples) -> float:
    scores, labels = ENGINE.outputs(scores_of, samples)
    return (scores.argmax(1) == labels).double().mean().item()


def learned(sequence: Sequence, seed: int, epochs: int = Settings.epochs) -> float:
    folder = sequence.checks.parent / "model"
    for data in sequence.updates:
        settings = Settings(epochs=epochs, seed=seed, device="cpu")
        learn_into(folder, str(data), read_examples, Start(sequence.model), settings, lambda *_: None)
    model, checks = lk.load_model(folder), read_examples(str(sequence.checks))
    return accuracy_of(model, numbered(checks, model.classes, model.encode))


def frozen_discriminant(sequence: Sequence, seed: int) -> float:
    # Nothing moves, so measuring the curvature would only take time.
    with mock.patch.object(lk.Keeper, "consolidate"):
        return learned(sequence, seed, epochs=0)


def opened(sequence: Sequence) -> tuple[NamedClassifier, list[ExampleSamples], ExampleSamples]:
    """Classes are numbered in the order in which they arrive."""
    model = open_classifier(sequence.model, sequence.kind).eval()
    sets = [read_examples(str(path)) for path in (*sequence.updates, sequence.checks)]
    classes = list(dict.fromkeys(name for examples in sets for name in examples.named_labels()))
    *updates, checks = (numbered(examples, classes, model.encoder) for examples in sets)
    return model, updates, checks


def nearest_means(sequence: Sequence, _seed: int) -> float:
    model, updates, checks = opened(sequence)
    features, labels = map(
        torch.cat, zip(*(ENGINE.outputs(model.backbone, each) for each in updates), strict=True)
    )
    means = torch.stack([features[labels == label].mean(0) for label in labels.unique()])
    return accuracy_of(lambda inputs: model.backbone(inputs) @ functional.normalize(means).T, checks)


def fine_tuned(sequence: Sequence, seed: int, rate: float) -> float:
    """The backbone and a linear head over the classes so far, under Adam."""
    torch.manual_seed(seed)
    model, updates, checks = opened(sequence)
    head, known = nn.Linear(model.head_weight.shape[1], int(checks.labels.max()) + 1), 0
    for samples in updates:
        known = max(known, int(samples.labels.max()) + 1)
        optimizer = torch.optim.Adam(
            [{"params": model.parameters(), "lr": rate}, {"params": head.parameters()}], 3e-3
        )
        for _ in range(FINE_TUNING_EPOCHS):
            for indices in torch.randperm(len(samples)).split(ENGINE.batch_size):
                inputs, labels = samples.batch(indices, ENGINE.device)
                optimizer.zero_grad()
                functional.cross_entropy(head(model.backbone(inputs))[:, :known], labels).backward()
                optimizer.step()
    return accuracy_of(lambda inputs: head(model.backbone(inputs)), checks)


def measured(name: str, label: str, arm: Callable[[Sequence, int], float], seed: int, split: str) -> float:
    def measure() -> dict[str, float]:
        with tempfile.TemporaryDirectory() as folder:
            return {"accuracy": arm(write_sequence(name, seed, split, Path(folder)), seed)}

    return 100 * kept_at(KEPT / f"own-{name}-{label}-{split}-{seed}.json", measure)["accuracy"]


def tuned_rate(name: str) -> float:
    def validation(rate: float) -> float:
        return measured(
            name, f"finetune-{rate:g}", partial(fine_tuned, rate=rate), VALIDATION_SEED, "validation"
        )

    return max(FINE_TUNING_RATES, key=validation)


def main() -> None:
    arms = {"learn": learned, "nearest-means": nearest_means, "frozen-lda": frozen_discriminant}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequence", choices=["cifar100", "pacs", "text"])
    parser.add_argument("--arms", nargs="+", choices=[*arms, "finetune"], default=[*arms, "finetune"])
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    found = {}
    for label in arguments.arms:
        if label == "finetune":
            rate = tuned_rate(arguments.sequence)
            label = f"finetune-{rate:g}"
            arms[label] = partial(fine_tuned, rate=rate)
        found[label] = [
            measured(arguments.sequence, label, arms[label], seed, "test") for seed in arguments.seeds
        ]
        print(f"{label:20} {spread(found[label])}", flush=True)
    ours = found.pop("learn", None)
    for label, theirs in found.items() if ours else ():
        gaps = [our - their for our, their in zip(ours, theirs, strict=True)]
        print(f"learn minus {label}, paired by seed: {spread(gaps)}")


if __name__ == "__main__":
    main()
