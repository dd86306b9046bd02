"""Whether an index of an embedder's old vectors still answers its new queries."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_NEIGHBOURS = 10
_SAMPLES_A_NEIGHBOUR = 8  # with fewer, any vector would find most of them by chance
_QUERIES_A_PASS = 1024


@dataclass
class Neighbours:
    """Each sample in turn is the query, and the old vectors of all the others are the index."""

    _by_place: dict[tuple[int, int], list[tuple[int, Tensor, Tensor]]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def add(self, index: int, before: Tensor, after: Tensor) -> None:
        """A sample may have several vectors, as one from each tower. Each has an index of its own."""
        for place, pair in enumerate(zip(before.cpu(), after.cpu(), strict=True)):
            self._by_place[len(before), place].append((index, *pair))

    def kept(self) -> float | None:
        """The share of the old query's nearest neighbours that the new one finds, in the worst index."""
        shares = []
        for _, old, new in self._found():
            shares.append((old[:, :, None] == new[:, None]).any(2).float().mean().item())
        return min(shares, default=None)

    def nearest(self) -> dict[int, tuple[int, int]]:
        """For each sample, the one that its old and its new vector find first."""
        found: dict[int, tuple[int, int]] = {}
        for indices, old, new in reversed(self._found()):
            firsts = zip(indices[old[:, 0]].tolist(), indices[new[:, 0]].tolist(), strict=True)
            found |= zip(indices.tolist(), firsts, strict=True)
        return found

    def _found(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        found = []
        for members in self._by_place.values():
            if count := min(MOST_NEIGHBOURS, len(members) // _SAMPLES_A_NEIGHBOUR):
                indices, before, after = zip(*members, strict=True)
                old, new = F.normalize(torch.stack(before)), F.normalize(torch.stack(after))
                found.append((torch.tensor(indices), _top(old, old, count), _top(new, old, count)))
        return found


def _top(queries: Tensor, index: Tensor, count: int) -> Tensor:
    parts = []
    for start in range(0, len(queries), _QUERIES_A_PASS):
        cosines = queries[start : start + _QUERIES_A_PASS] @ index.T
        cosines.diagonal(start).fill_(-torch.inf)
        parts.append(cosines.topk(count).indices)
    return torch.cat(parts)
