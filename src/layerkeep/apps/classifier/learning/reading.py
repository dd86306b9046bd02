"""The one pass over labelled data, which gives its features and what it is recognised by."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from layerkeep.apps.classifier.learning.embedding import features_of, input_batches
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.data.examples import Examples
from layerkeep.system.errors import LayerkeepError

ProgressCallback = Callable[[str, int, int, str], None]
"""Takes the stage, how much of it is done, its total, and a note."""


@dataclass(frozen=True)
class Reading:
    features: Tensor
    fingerprints: Tensor
    """64 bits of each input's hash."""
    checksum: bytes
    """Of all inputs and labels."""


def read_through(
    model: NamedClassifier, examples: Examples, progress: ProgressCallback, stage: str = "Reading"
) -> Reading:
    examples = model.as_input(examples)
    labels, digest, fingerprints = examples.label_sets(), hashlib.sha256(), []

    def read(row: int) -> Any:
        value = examples.read(row)
        content = value.encode(errors="replace") if isinstance(value, str) else value.tobytes()
        for part in (*(name.encode() for name in labels[row]), content):
            digest.update(part)
            digest.update(b"\0")
        fingerprints.append(int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True))
        return value

    features, done = torch.empty(examples.count, sum(model.blocks)), 0
    for inputs in input_batches(model, examples.count, read):
        features[done : done + len(inputs)] = features_of(model, inputs)
        done += len(inputs)
        progress(stage, done, examples.count, f"{examples.count} samples")
    if not features.isfinite().all():
        raise LayerkeepError("The model gives features that are not finite. Check its weights.")
    return Reading(features, torch.tensor(fingerprints), digest.digest())
