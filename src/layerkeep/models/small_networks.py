"""SmallCNN, MediumCNN and an MLP.

The paper does not give its two CNNs, so these are plain ones of 4 and 6 layers, counting the head.
The documented figures depend on them: add a network rather than change one.
"""

import math
from collections.abc import Sequence

from torch import nn

from layerkeep.models.classifier import Classifier

InputShape = tuple[int, int, int]


def small_cnn(input_shape: InputShape, head_sizes: Sequence[int]) -> Classifier:
    return _network(input_shape, head_sizes, channels=(16, 32), hidden=(64,))


def medium_cnn(input_shape: InputShape, head_sizes: Sequence[int]) -> Classifier:
    return _network(input_shape, head_sizes, channels=(16, 32, 64, 64), hidden=(256,))


def mlp(input_shape: InputShape, head_sizes: Sequence[int], hidden: Sequence[int] = (400, 400)) -> Classifier:
    return _network(input_shape, head_sizes, channels=(), hidden=hidden)


def _network(
    input_shape: InputShape, head_sizes: Sequence[int], channels: Sequence[int], hidden: Sequence[int]
) -> Classifier:
    backbone = nn.Sequential()
    depth, height, width = input_shape
    for number, outputs in enumerate(channels, start=1):
        # Leaving out the padding saves a quarter of the time, so only maps too small to lose a border get it.
        padding = int(min(height, width) < 5)
        backbone.add_module(f"conv{number}", _he_initialised(nn.Conv2d(depth, outputs, 3, padding=padding)))
        # Pooling commutes with ReLU, and going first leaves ReLU a quarter of the values.
        backbone.add_module(f"pool{number}", nn.MaxPool2d(2, ceil_mode=True))
        backbone.add_module(f"relu{number}", nn.ReLU())
        depth = outputs
        height, width = (math.ceil(side / 2) - 1 + padding for side in (height, width))
    backbone.add_module("flatten", nn.Flatten())
    features = depth * height * width
    for number, outputs in enumerate(hidden, start=1):
        backbone.add_module(f"fc{number}", _he_initialised(nn.Linear(features, outputs)))
        backbone.add_module(f"relu{len(channels) + number}", nn.ReLU())
        features = outputs
    return Classifier(backbone, features, head_sizes)


def _he_initialised(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    """Torch's default shrinks the signal in each layer, which stalls the first epochs of a plain CNN."""
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
