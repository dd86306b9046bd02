"""A backbone's features, a few inputs at a time, so that memory does not grow with the inputs."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.data.encoders import PADDING, TextEncoder
from layerkeep.system.errors import warn

_TEXTS_SORTED_AT_ONCE = 1024
_TOKENS_A_BATCH = 2048
# On a CPU, the activations of more images no longer fit the cache.
_IMAGES_A_BATCH = {"cpu": 8, "accelerator": 32}


def input_batches(model: NamedClassifier, count: int, read: Callable[[int], Any]) -> Iterator[Tensor]:
    """Each input is read once, in order."""
    where, encoder, cut = "cpu" if model.head_weight.is_cpu else "accelerator", model.encoder, 0
    size = _TEXTS_SORTED_AT_ONCE if model.kind == "text" else _IMAGES_A_BATCH[where]
    for first in range(0, count, size):
        values = map(read, range(first, min(first + size, count)))
        if not isinstance(encoder, TextEncoder):
            yield encoder(values)
            continue
        inputs = encoder(texts := list(values))
        cut += sum(map(encoder.cuts, itertools.compress(texts, (inputs[:, -1] != PADDING).tolist())))
        yield inputs
    if cut and isinstance(encoder, TextEncoder):
        warn(
            f"{cut} of the {count} texts are longer than {encoder.max_length} tokens, and are cut there. To "
            "read more, start a new folder with a higher --max-length, or from a model that takes more."
        )


@torch.no_grad()
def features_of(model: NamedClassifier, inputs: Tensor) -> Tensor:
    """On the model's device. Texts run beside those of a like length, so that there is little padding."""
    inputs = placed(model, inputs)
    if model.kind == "image":
        return model.features(inputs)
    lengths, order = (inputs != PADDING).sum(1).sort(descending=True, stable=True)
    found, first = [], 0
    while first < len(order):
        size = max(1, _TOKENS_A_BATCH // max(1, int(lengths[first])))
        size = min(size, int((4 * lengths[first:] >= 3 * lengths[first]).sum()))
        found.append(model.features(inputs[order[first : first + size]]))
        first += size
    return torch.cat(found)[order.argsort()]


def placed(model: NamedClassifier, inputs: Tensor) -> Tensor:
    """On the model's device, and pixels in its precision."""
    return inputs.to(model.head_weight) if inputs.is_floating_point() else inputs.to(model.head_weight.device)
