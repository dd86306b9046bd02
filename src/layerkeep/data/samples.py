"""The samples of a task, and batches of them.

Images stay in the data set as bytes and become floats a batch at a time, so that a task costs no
memory beyond its row numbers, and no loader process is needed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

Batch = tuple[Tensor, Tensor]


class Samples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: Tensor, device: torch.device) -> Batch:
        """The inputs and labels at `indices`."""


@dataclass(frozen=True)
class ImageSamples:
    """Some `rows` of `pixels`, with the `labels` that they have in one task."""

    pixels: Tensor
    rows: Tensor
    labels: Tensor
    mean: tuple[float, ...]
    std: tuple[float, ...]
    permutation: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: Tensor, device: torch.device) -> Batch:
        pixels = self.pixels.index_select(0, self.rows[indices]).to(device)
        count, height, width, channels = pixels.shape
        flat = pixels.view(count, -1).float()
        if self.permutation is not None:
            positions = self.permutation[:, None] * channels + torch.arange(channels)
            flat = flat.gather(1, positions.view(1, -1).to(device).expand_as(flat))
        # Broadcasting over whole images vectorises; broadcasting over three channels does not.
        mean, std = torch.tensor([self.mean, self.std], device=device).repeat(1, height * width)
        images = flat.sub_(mean).div_(std).view(count, height, width, channels)
        # The view keeps channels last in memory, where CPU convolution and pooling are fastest.
        return images.permute(0, 3, 1, 2), self.labels[indices].to(device)


@dataclass(frozen=True)
class JoinedSamples:
    """Several sets of samples as one, each with its offset added to its labels."""

    parts: Sequence[Samples]
    label_offsets: Sequence[int]

    def __len__(self) -> int:
        return sum(len(part) for part in self.parts)

    def batch(self, indices: Tensor, device: torch.device) -> Batch:
        inputs, labels, places = [], [], []
        start = 0
        for part, offset in zip(self.parts, self.label_offsets, strict=True):
            (inside,) = torch.where((indices >= start) & (indices < start + len(part)))
            if len(inside):
                part_inputs, part_labels = part.batch(indices[inside] - start, device)
                inputs.append(part_inputs)
                labels.append(part_labels + offset)
                places.append(inside)
            start += len(part)
        order = torch.cat(places).argsort().to(device)
        return torch.cat(inputs)[order], torch.cat(labels)[order]


@dataclass(frozen=True)
class OrderedBatches:
    """Every sample once, in order. It can be iterated again."""

    samples: Samples
    batch_size: int
    device: torch.device

    def __iter__(self) -> Iterator[Batch]:
        for indices in torch.arange(len(self.samples)).split(self.batch_size):
            yield self.samples.batch(indices, self.device)


def batches_per_epoch(samples: Samples, batch_size: int) -> int:
    return max(1, len(samples) // batch_size)


def shuffled_batches(samples: Samples, batch_size: int, device: torch.device, seed: int) -> Iterator[Batch]:
    """Batches without end, shuffled anew each epoch.

    The remainder of an epoch is left out: a task would otherwise end on the noisy step of a few samples.
    """
    generator = torch.Generator().manual_seed(seed)
    while True:
        order = torch.randperm(len(samples), generator=generator)
        for indices in order.split(batch_size)[: batches_per_epoch(samples, batch_size)]:
            yield samples.batch(indices, device)
