"""Whether training the backbone wins, found out on a part of the first update's data.

Later updates never try it: the old classes' samples are gone, so nothing could show what they would lose.
"""

import copy
import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from layerkeep.apps.classifier.heads.fitting import Setting
from layerkeep.apps.classifier.learning.embedding import features_of
from layerkeep.apps.classifier.learning.fine_tuning import BATCH_SIZE
from layerkeep.apps.classifier.learning.reading import ProgressCallback, Reading
from layerkeep.apps.classifier.learning.reservoir import Reservoir
from layerkeep.apps.classifier.learning.validation import NewData
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.data.examples import Examples
from layerkeep.data.samples import Samples
from layerkeep.training.loop import DivergedError

_FEWEST_SAMPLES = 256
_FEWEST_A_CLASS = 32
_MOST_TRAINED = 512
_MOST_HELD_OUT = 192
_ROOM_TO_WIN = 0.1
_PROMISING, _CONVINCING = 1.0, 1.645  # in standard errors


def trial_rows(data: NewData, seed: int) -> Tensor:
    """The samples that a trial would use; none where the data is too little for training to win."""
    count = len(data.groups)
    if data.earlier.groups or count < max(_FEWEST_SAMPLES, _FEWEST_A_CLASS * len(data.groups.unique())):
        return torch.zeros(0, dtype=torch.int64)
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    trained, held = order[~data.held[order]], order[data.held[order]]
    chosen = trained[: min(_MOST_TRAINED, max(_FEWEST_SAMPLES, count // 4))]
    # The trial's heads need a sample of every class.
    first = torch.stack([trained[data.groups[trained] == group][0] for group in data.groups.unique()])
    rows: Tensor = torch.cat([chosen, first, held[:_MOST_HELD_OUT]]).unique()
    return rows


def try_training(
    model: NamedClassifier,
    examples: Examples,
    data: NewData,
    reading: Reading,
    setting: Setting,
    train: Callable[[Samples], dict[str, float]],
    progress: ProgressCallback,
) -> tuple[Literal["frozen", "tried", "trained"], Reading, dict[str, float]]:
    """What became of the backbone, the data as it now reads it, and how its layers moved."""
    if not reading.inputs:
        return "frozen", reading, {}
    frozen = data.are_right(reading.features, setting)
    if frozen.double().mean() > 1 - _ROOM_TO_WIN:
        return "frozen", reading, {}
    rows, inputs = torch.tensor(list(reading.inputs)), torch.stack(list(reading.inputs.values()))
    part, weights = data.part(rows), copy.deepcopy(model.backbone.state_dict())
    try:
        moved = train(Reservoir.holding(inputs[~part.held], part.groups[~part.held]))
        features = torch.cat([features_of(model, each).cpu() for each in inputs.split(BATCH_SIZE)])
        if (
            lead(part.are_right(features, setting), part.are_right(reading.features[rows], setting))
            >= _PROMISING
        ):
            trained = reading.again(model, examples, progress)
            if lead(data.are_right(trained.features, setting), frozen) >= _CONVINCING:
                return "trained", trained, moved
    except DivergedError:
        pass  # a loss like any other
    model.backbone.load_state_dict(weights)
    return "tried", reading, {}


def lead(right: Tensor, rival_right: Tensor) -> float:
    """McNemar's statistic: the samples won less those lost, in standard errors."""
    won, lost = int((right & ~rival_right).sum()), int((~right & rival_right).sum())
    return (won - lost) / math.sqrt(max(1, won + lost))
