"""The piece of the quadratic for a layer that is trained through LoRA adapters.

It weighs the change of the layer's merged weight, W + Σ s B A. That change is only ever held as two thin
factors, so nothing here has the size of W.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from layerkeep.adapters.layers import LoraPair, base_times, lora_pairs
from layerkeep.calling.prediction import working_dtype
from layerkeep.curvature.fisher.adapted_layers import RANK, KroneckerProduct
from layerkeep.curvature.fisher.eigenbasis import cell_sizes
from layerkeep.curvature.fisher.factors import Spectrum
from layerkeep.protection.placement import Placement
from layerkeep.protection.terms import KroneckerTerm
from layerkeep.system.batched import groups, per_member, stacked
from layerkeep.system.on_demand import present
from layerkeep.system.sharding.shards import as_whole

FINGERPRINT_VECTORS = 4
# Rounding a weight to bfloat16 changes it by about a third of this.
_UNNOTICED_CHANGE = 5e-3


class LowRank(NamedTuple):
    """The matrix up · down, or several along a leading dimension."""

    up: Tensor
    down: Tensor

    def __neg__(self) -> "LowRank":
        return LowRank(-self.up, self.down)

    def minus(self, other: "LowRank") -> "LowRank":
        if self.up.shape == other.up.shape:
            # In this form, nearly equal factors do not cancel in the products that follow.
            ups, downs = (self.up - other.up, other.up), (self.down, self.down - other.down)
        else:
            ups, downs = (self.up, -other.up), (self.down, other.down)
        return LowRank(torch.cat(ups, -1), torch.cat(downs, -2))

    def trimmed(self) -> "LowRank":
        """Without the ranks that add nothing, as all of a fresh adapter's do."""
        used = self.up.any(0) & self.down.any(1)
        return LowRank(self.up.detach()[:, used], self.down.detach()[used])


class FactorNames(NamedTuple):
    up: str
    down: str
    scale: float


@dataclass
class AdapterTerm:
    """½ tr(Δᵀ G Δ C), where Δ is how far the merged weight has moved and G ⊗ C is `curvature`."""

    module: str
    layer: str
    curvature: KroneckerProduct
    anchor: LowRank
    """What has to be added to the base weight, as it is now, to give the consolidated weight."""
    fingerprint: Tensor
    """The base weight times a few fixed vectors, which shows when an adapter has been merged into it."""
    undecayed: float = 1.0
    """The curvature's trace without decay, over its trace."""
    factors: list[FactorNames] = field(default_factory=list)
    """The adapters that the layer had when it was last looked up."""
    last_seen: list[LoraPair] = field(default_factory=list)
    """Their tensors, which still say what was merged after the adapters are gone."""

    @classmethod
    def at_present(
        cls, module: str, layer: str, curvature: KroneckerProduct, found: nn.Module
    ) -> "AdapterTerm":
        """Anchored at the weights that `found` has now."""
        outputs, inputs = curvature.outputs.vectors, curvature.inputs.vectors
        nothing = LowRank(outputs[:, :0], inputs[:, :0].T)
        term = cls(module, layer, curvature, nothing, base_times(found, _fixed_vectors(inputs)))
        term.anchor = term.update(lora_pairs(found)).trimmed()
        return term

    @classmethod
    def from_block(cls, module: str, layer: str, block: KroneckerTerm) -> "AdapterTerm":
        """For an adapter that was added to a layer after the layer itself had been consolidated."""
        left, right = block.basis.left[0], block.basis.right[0]
        weight = block.anchor[0, :, : len(right) - block.block.has_bias]
        by_output, by_input = block.values[0] @ cell_sizes(right), cell_sizes(left) @ block.values[0]
        trace = (by_output @ cell_sizes(left)).clamp(min=torch.finfo(weight.dtype).tiny)
        curvature = KroneckerProduct(
            Spectrum.from_cells(left, by_output, len(weight), RANK),
            Spectrum.from_cells(right, by_input / trace, weight.shape[1], RANK),
        )
        share = curvature.inputs.trace().clamp(min=torch.finfo(weight.dtype).tiny)
        curvature = KroneckerProduct(curvature.outputs.scaled(share), curvature.inputs.scaled(1 / share))
        nothing = LowRank(weight[:, :0], weight[:0])
        undecayed = ((block.curvature[0] * block.basis.sizes()).sum() / trace).item() or 1.0
        return cls(module, layer, curvature, nothing, weight @ _fixed_vectors(weight.T), undecayed)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.anchor.up), self.anchor.down.shape[1]

    def tensors(self) -> list[Tensor]:
        return [*self.curvature.outputs, *self.curvature.inputs, *self.anchor]

    def update(self, pairs: Sequence[LoraPair]) -> LowRank:
        """Σ s B A."""
        like = self.fingerprint
        ups = [self.anchor.up[:, :0], *(pair.scale * as_whole(pair.up).to(like) for pair in pairs)]
        downs = [self.anchor.down[:0], *(as_whole(pair.down).to(like) for pair in pairs)]
        return LowRank(torch.cat(ups, 1), torch.cat(downs))

    def pairs(self, parameters: Mapping[str, Tensor]) -> list[LoraPair]:
        return [LoraPair(parameters[up], parameters[down], scale) for up, down, scale in self.factors]

    def follow(self, weight: Tensor, placement: Placement) -> None:
        """Go to rest in `placement`, at a weight's device and precision, where any of those has changed."""
        now = type(self.fingerprint), self.fingerprint.dtype, self.fingerprint.device
        if placement.is_plain and now == (Tensor, working_dtype(weight.dtype), weight.device):
            return
        hold, sides = (
            partial(placement.hold, parameter=weight),
            (self.curvature.outputs, self.curvature.inputs),
        )
        self.curvature = KroneckerProduct(
            *(Spectrum(hold(side.vectors, may_round=True), hold(side.values)) for side in sides)
        )
        self.anchor, self.fingerprint = LowRank(*map(hold, self.anchor)), hold(self.fingerprint)

    @torch.inference_mode(False)
    @torch.no_grad()
    def notice_merge(self, found: nn.Module) -> tuple[LowRank | None, bool]:
        """Keep the anchor true if an adapter has gone into the base weight or come out of it.

        Returns that change of the base weight, if any, and whether it has also changed in some other way.
        """
        vectors = _fixed_vectors(self.curvature.inputs.vectors)
        with torch.autocast(vectors.device.type, enabled=False):
            now = base_times(found, vectors)
            if now.equal(present(self.fingerprint)):
                return None, False
            changes = [
                self.update([]),
                self.anchor,
                self.update(self.last_seen),
                -self.update(lora_pairs(found)),
            ]
            misses = [(now - self.fingerprint - up @ (down @ vectors)).norm().item() for up, down in changes]
        change, self.fingerprint = changes[misses.index(min(misses))], now
        self.anchor = self.anchor.minus(change).trimmed()
        return change, min(misses) > _UNNOTICED_CHANGE * now.norm().item()


def adapter_energies(terms: Sequence[AdapterTerm], parameters: Mapping[str, Tensor]) -> list[Tensor]:
    """Each term's quadratic. Those of one shape are computed together."""

    def shapes(term: AdapterTerm) -> Hashable:
        ranks = tuple(parameters[names.up].shape[1] for names in term.factors)
        return term.shape, term.anchor.up.shape, ranks, term.curvature.shapes

    energies: dict[int, Tensor] = {}
    for alike in groups(terms, shapes, lambda term: term.curvature.outputs.vectors):
        anchor = LowRank(*map(stacked, zip(*(term.anchor for term in alike), strict=True)))
        ups, downs = [anchor.up[..., :0]], [anchor.down[:, :0]]
        for factors in zip(*(term.factors for term in alike), strict=True):
            up_names, down_names, scales = zip(*factors, strict=True)
            up, down = (
                stacked([as_whole(parameters[name]) for name in names]) for names in (up_names, down_names)
            )
            ups.append(per_member(scales, anchor.up) * up.to(anchor.up))
            downs.append(down.to(anchor.up))
        up, down = LowRank(torch.cat(ups, -1), torch.cat(downs, -2)).minus(anchor)
        outputs = Spectrum.stacked([term.curvature.outputs for term in alike])
        inputs = Spectrum.stacked([term.curvature.inputs for term in alike])
        energies |= zip(
            map(id, alike), 0.5 * (outputs.gram(up) * inputs.gram(down.mT)).sum((1, 2)), strict=True
        )
    return [energies[id(term)] for term in terms]


def _fixed_vectors(like: Tensor) -> Tensor:
    """As many rows as `like`. They come from a formula, since a state outlives any random generator."""
    places = torch.arange(len(like) * FINGERPRINT_VECTORS, dtype=torch.float64, device="cpu")
    return (places.square() * 0.6180339887498949).frac().sub(0.5).view(len(like), -1).to(like)
