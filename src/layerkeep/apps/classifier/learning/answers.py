"""What a classifier says of its inputs."""

import numbers
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerkeep.apps.classifier.heads.head import familiarity
from layerkeep.apps.classifier.learning.embedding import features_of, input_batches
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.data.examples import Examples
from layerkeep.system.errors import LayerkeepError


class Answer(NamedTuple):
    classes: tuple[str, ...]
    """Likeliest first. None for a rejected input, and several only from a model that learned such labels."""
    top: list[tuple[str, float]]
    """The likeliest classes and their probabilities, also for a rejected input."""

    @property
    def probability(self) -> float:
        return self.top[0][1]


def feature_batches(model: NamedClassifier, examples: Examples) -> Iterator[Tensor]:
    batches = input_batches(model, examples.count, model.as_input(examples).read)
    return (features_of(model, inputs) for inputs in batches)


def least_familiarity(model: NamedClassifier, reject: float | None) -> float | None:
    """Below it lies the share `reject` of known inputs."""
    if reject is None:
        return None
    if isinstance(reject, bool) or not isinstance(reject, numbers.Real) or not 0 <= float(reject) < 1:
        raise LayerkeepError(
            f"reject is the share of known inputs to turn away, as in 0.05, and below 1; got {reject!r}."
        )
    if not reject:
        return None
    if (thresholds := model.head.thresholds) is None:
        raise LayerkeepError(
            "This version cannot reject: it is in format 1, or your own classifier as it came, or it has "
            "one sample a class. Any later update with a few more samples can."
        )
    return float(np.interp(reject, np.linspace(0, 1, len(thresholds)), thresholds.float().cpu()))


@torch.no_grad()
def answers_to(
    model: NamedClassifier, features: Tensor, top: int = 1, least: float | None = None
) -> list[Answer]:
    head, names = model.head, model.classes
    probabilities, places = head.probabilities(features).cpu().sort(descending=True, stable=True)
    given = torch.ones(len(features)) if head.members is None else (probabilities > 0.5).sum(1).clamp(min=1)
    if least is not None and head.centres is not None:
        given[familiarity(features, head.centres).cpu() < least] = 0
    most = max(top, int(given.max()))
    rows = zip(given.long().tolist(), places[:, :most].tolist(), probabilities[:, :top].tolist(), strict=True)
    return [
        Answer(
            tuple(names[place] for place in order[:count]),
            [(names[place], round(share, 6)) for place, share in zip(order, shares, strict=False)],
        )
        for count, order, shares in rows
    ]


def answers_for(
    model: NamedClassifier,
    examples: Examples,
    progress: Callable[[int], None] = lambda _: None,
    top: int = 1,
    reject: float | None = None,
) -> list[Answer]:
    least, answers = least_familiarity(model, reject), list[Answer]()
    for features in feature_batches(model, examples):
        answers += answers_to(model, features, top, least)
        progress(len(answers))
    return answers


def described(examples: Examples, row: int) -> str:
    """The text itself, or where the image is."""
    return str(examples.read(row)) if examples.kind == "text" else examples.place(row)
