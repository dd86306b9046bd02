"""The samples that a model folder keeps for replay, if it is asked to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from layerkeep.data.samples import Batch, Samples


@dataclass(frozen=True)
class Reservoir:
    """Inputs kept for replay. Each has a random lot and the lowest stay, so all are equally likely."""

    capacity: Tensor
    inputs: Tensor
    labels: Tensor
    lots: Tensor

    @classmethod
    def empty(cls) -> "Reservoir":
        return cls(torch.tensor(0), torch.zeros(0), torch.zeros(0, dtype=torch.int64), torch.zeros(0))

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, indices: Tensor, device: torch.device, seeds: Tensor | None = None) -> Batch:
        return self.inputs[indices].to(device), self.labels[indices].to(device)

    def labelled(self, labels: Tensor) -> "Reservoir":
        """With these labels, and without the samples whose label is −1."""
        kept = labels >= 0
        return Reservoir(self.capacity, self.inputs[kept], labels[kept], self.lots[kept])

    def offered(self, samples: Samples, capacity: int | None, seed: int) -> "Reservoir":
        capacity = int(self.capacity) if capacity is None else capacity
        if not capacity:
            return Reservoir.empty()
        lots = torch.cat([self.lots, torch.rand(len(samples), generator=torch.Generator().manual_seed(seed))])
        winners, cpu = lots.argsort()[:capacity].sort().values, torch.device("cpu")
        old, new = winners[winners < len(self)], winners[winners >= len(self)] - len(self)
        parts = [source.batch(rows, cpu) for source, rows in ((self, old), (samples, new)) if len(rows)]
        inputs, labels = (torch.cat(column) for column in zip(*parts, strict=True))
        return Reservoir(torch.tensor(capacity), inputs, labels, lots[winners])
