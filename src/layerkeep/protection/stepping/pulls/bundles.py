"""Terms of one shape, stacked, so that the number of operations does not grow with the model's depth."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from layerkeep.curvature.fisher.blocks import Block
from layerkeep.curvature.fisher.eigenbasis import Eigenbasis
from layerkeep.curvature.gradients.factored import MatrixShape
from layerkeep.protection.terms import KroneckerTerm, Term
from layerkeep.system.batched import groups, stacked


class Bundle:
    """Its methods are a `Term`'s, for tensors that have the members along a first dimension."""

    def __init__(self, members: Mapping[int, Term]) -> None:
        self.indices, self.terms = list(members), list(members.values())
        first = self.terms[0]
        self.dtype, self._block = first.anchor.dtype, None
        if isinstance(first, KroneckerTerm):
            # Stacked, the members are the groups of one block.
            block, count = first.block, len(members)
            outputs, *others = block.shape[::-1] if block.matrix.transposed else block.shape
            self._is_transposed = block.matrix.transposed
            self._block = Block(
                block.names, (count * outputs, *others), MatrixShape(count * block.matrix.groups)
            )
        self._basis: Eigenbasis | None = None

    @property
    def is_diagonal(self) -> bool:
        return self._block is None

    def stack(self, tensor_of: Callable[[Term], Tensor]) -> Tensor:
        return stacked([tensor_of(term) for term in self.terms]).to(self.dtype)

    def names(self, place: int) -> list[str]:
        """Of the members' weights at place 0, and of their biases at place 1."""
        return [term.names[place] for term in self.terms]

    def pack(self, parts: Sequence[Tensor]) -> Tensor:
        if self._block is None:
            return parts[0]
        parts = [parts[0].mT, *parts[1:]] if self._is_transposed else parts
        return self._by_member(self._block.pack([part.flatten(0, 1) for part in parts]))

    def unpack(self, packed: Tensor) -> list[Tensor]:
        if self._block is None:
            return [packed]
        weights, *biases = map(self._by_member, self._block.unpack(packed.flatten(0, 1)))
        return [weights.mT if self._is_transposed else weights, *biases]

    def scale(self, packed: Tensor, values: Tensor) -> Tensor:
        if self._block is None:
            return packed * values
        return self._by_member(self.basis().scale(packed.flatten(0, 1), values.flatten(0, 1)))

    def energies(self, displacement: Tensor) -> Tensor:
        """Each member's drift by its own quadratic."""
        if self._block is None:
            cells = displacement.square()
        else:
            cells = self._by_member(self.basis().energies(None, displacement.flatten(0, 1).unsqueeze(0)))
        return 0.5 * (cells * self.stack(lambda term: term.curvature)).reshape(len(cells), -1).sum(1)

    def basis(self) -> Eigenbasis:
        if self._basis is None:
            bases = [term.basis for term in self.terms if isinstance(term, KroneckerTerm)]
            left, right = stacked([own.left for own in bases]), stacked([own.right for own in bases])
            is_rounded = any(own.is_rounded for own in bases)
            self._basis = Eigenbasis(left.flatten(0, 1), right.flatten(0, 1), is_rounded).restored()
        return self._basis

    def _by_member(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 0, (len(self.terms), -1))


def bundles(terms: Iterable[tuple[int, Term]], also_alike: Callable[[int], Hashable]) -> Iterator[Bundle]:
    """One at a time, since a bundle holds its members' bases. `terms` come with their indices."""

    def kind(member: tuple[int, Term]) -> Hashable:
        index, term = member
        shapes: tuple[Hashable, ...] = term.anchor.shape, term.values.shape, len(term.names)
        if isinstance(term, KroneckerTerm):
            shapes += term.block.shape, term.block.matrix, term.basis.left.shape, term.basis.right.shape
        return shapes, also_alike(index)

    return (Bundle(dict(group)) for group in groups(terms, kind, lambda member: member[1].anchor))
