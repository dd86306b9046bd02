"""The Fisher of linear layers and convolutions in a Kronecker eigenbasis, and the diagonal for the rest.

One pass finds each block's basis, shared with the tasks before. A second measures the task's curvature
in that basis from per-sample gradients, so the scale does not rest on inputs and gradients being
independent.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from layerkeep.calling.objective import Objective
from layerkeep.calling.prediction import Prediction, working_dtype
from layerkeep.calling.sampling import Indices, Sample
from layerkeep.curvature.fisher.blocks import Block, affordable_rank, find_blocks
from layerkeep.curvature.fisher.diagonal import (
    DiagonalSums,
    along,
    reached_anywhere,
    refuse_overflow,
    total_units,
)
from layerkeep.curvature.fisher.eigenbasis import Eigenbasis, cell_sizes
from layerkeep.curvature.fisher.factors import Factor, add_partial_traces
from layerkeep.curvature.gradients.factored import slices
from layerkeep.curvature.gradients.sample_gradients import SampleGradients, Signal
from layerkeep.system.progress import tracked

# With the anchor, the state stays within 4 numbers a weight. A small model may have more.
_NUMBERS_A_WEIGHT = 2.9
_LEAST_ROOM = 100_000
# Each vector of a side as long as a vocabulary costs as much as those of all other layers together.
_VOCABULARY_SIZE = 30_000
_VOCABULARY_RANK = 32
_BASIS_SHARE = 0.4
_FEWEST_FOR_A_PASS = 400
_CONFIDENCE_POWER = 0.5
_LEAST_UNCERTAINTY = 1e-5
_FLOOR = 0.01


class BlockCurvature(NamedTuple):
    block: Block
    basis: Eigenbasis
    values: Tensor


def random_signs(seed: int) -> Signal:
    """The Fisher from its square root times random signs, with confident predictions raised.

    A drawn label is nearly always the predicted one in a confident model, so a few samples would carry
    the whole estimate. Here every sample counts, at the same cost.

    A confident prediction has almost no curvature, but gains it exponentially once it is pushed. So it
    counts with the geometric mean of its own curvature and that at the decision boundary.
    """

    def signal(prediction: Prediction, indices: Indices) -> Iterator[Tensor]:
        rows = prediction.scored.rows.detach()
        family, signs, directions = prediction.family, prediction.signs(seed, indices), torch.empty_like(rows)
        for run in slices(len(rows), rows.shape[1], rows.device):
            lift = family.uncertainty(rows[run]).clamp(_LEAST_UNCERTAINTY, 1) ** (-_CONFIDENCE_POWER / 2)
            torch.mul(lift, family.fisher_root(rows[run], signs(run)), out=directions[run])
        yield along(prediction, directions)

    return signal


def with_floor(basis: Eigenbasis, values: Tensor) -> Tensor:
    """A block's values, raised by a share of their mean.

    A direction without curvature is harmless only while the other layers stay put. Left free, it would
    be held by no strength.
    """
    sizes = basis.sizes()
    return values + _FLOOR * (values * sizes).sum() / (len(values) * sizes.sum())


def measure_blocks(
    objective: Objective,
    sample: Sample,
    turns: Sequence[Mapping[str, Tensor]],
    signal: Signal,
    earlier: Sequence[BlockCurvature],
    may_join: Callable[[str, str], bool],
    diagonal: set[str],
) -> Iterator[tuple[list[BlockCurvature], dict[str, Tensor]]]:
    """This task's curvature for the blocks and the other parameters that it reaches.

    The parameters come in `turns`, each with passes of its own. `earlier` blocks keep their make-up, and
    names in `diagonal` stay outside any block.
    """
    parameters = {name: value for turn in turns for name, value in turn.items()}
    known = {old.block.names[0]: old for old in earlier if old.block.names[0] in parameters}
    taken = diagonal | {name for old in known.values() for name in old.block.names}
    plans = []
    for turn in turns:
        own = [
            replace(old.block, shape=tuple(turn[name].shape)) for name, old in known.items() if name in turn
        ]
        gradients = SampleGradients(objective, turn, signal, [block.names for block in own])
        own += _discover(
            gradients, sample, lambda weight, bias: bias not in taken and may_join(weight, bias), taken
        )
        plans.append((gradients, own))

    blocks = [block for _, own in plans for block in own]
    in_blocks = {name for block in blocks for name in block.names}
    weights = sum(parameter.numel() for parameter in parameters.values())
    outside = sum(parameter.numel() for name, parameter in parameters.items() if name not in in_blocks)
    rank = affordable_rank(blocks, max(_NUMBERS_A_WEIGHT * weights, _LEAST_ROOM) - outside)
    return (_measure(gradients, sample, own, parameters, rank, known) for gradients, own in plans)


def _measure(
    gradients: SampleGradients,
    sample: Sample,
    blocks: Sequence[Block],
    parameters: Mapping[str, Tensor],
    rank: int,
    known: Mapping[str, BlockCurvature],
) -> tuple[list[BlockCurvature], dict[str, Tensor]]:
    in_blocks = {name for block in blocks for name in block.names}
    # Values from other samples than the basis are not flattered by its fit, and halve the cost.
    for_basis = max(_FEWEST_FOR_A_PASS, round(_BASIS_SHARE * sample.size))
    bases = _find_bases(gradients, sample.part(0, for_basis), blocks, parameters, rank, known)
    sample = sample.part(max(0, min(for_basis, sample.size - _FEWEST_FOR_A_PASS)), sample.size)

    energies = {
        block: basis.left.new_zeros(len(basis.left), *basis.sizes().shape) for block, basis in bases.items()
    }
    sums, gradients.units = DiagonalSums(parameters), 0
    with sample.ranks.together():
        for chunk in tracked(sample, "Measuring the importance of the weights"):
            for found in gradients(chunk):
                for block, basis in bases.items():
                    for outputs, inputs in block.sample_factors(found):
                        energies[block] += basis.energies(outputs, inputs)
                for name in found.keys() - in_blocks:
                    sums.add(name, found[name])
    units = total_units(sample, gradients.units)
    sample.ranks.sum_(energies.values())
    measured = [
        BlockCurvature(block, basis, energies[block] / (units * basis.sizes()))
        for block, basis in bases.items()
    ]
    for block, _, values in measured:
        refuse_overflow(block.names[0], values)
    return measured, sums.means(sample, gradients.units)


def _discover(
    gradients: SampleGradients, sample: Sample, may_join: Callable[[str, str], bool], taken: set[str]
) -> list[Block]:
    with sample.ranks.together():
        blocks = [block for found in gradients(sample.first(3)) for block in find_blocks(found, may_join)]
    by_weight = {block.names[0]: block for seen in sample.ranks.gather(blocks) for block in seen}
    return [by_weight[name] for name in sorted(by_weight) if name not in taken]


def _find_bases(
    gradients: SampleGradients,
    sample: Sample,
    blocks: Sequence[Block],
    parameters: Mapping[str, Tensor],
    rank: int,
    known: Mapping[str, BlockCurvature],
) -> dict[Block, Eigenbasis]:
    """The eigenvectors of each block's two partial traces, Σ X Xᵀ and Σ Xᵀ X over sample gradients X."""
    factors: dict[Block, tuple[Factor, Factor]] = {}

    def factors_of(block: Block) -> tuple[Factor, Factor]:
        if block not in factors:
            groups, outputs, inputs = block.size
            weight = parameters[block.names[0]]
            like = torch.empty(0, dtype=working_dtype(weight.dtype), device=weight.device)
            left, right = (
                rank if size < _VOCABULARY_SIZE else min(rank, _VOCABULARY_RANK) for size in (outputs, inputs)
            )
            factors[block] = Factor(groups, outputs, left, like), Factor(groups, inputs, right, like)
        return factors[block]

    gradients.units = 0
    with sample.ranks.together():
        for chunk in tracked(sample, "Measuring the importance of the weights"):
            for found in gradients(chunk):
                for block in blocks:
                    for outputs, inputs in block.sample_factors(found):
                        add_partial_traces(*factors_of(block), outputs, inputs)
    units = total_units(sample, gradients.units)
    reached = reached_anywhere(sample, [block.names[0] for block in factors])

    bases = {}
    for block in blocks:
        if block.names[0] not in reached:
            continue
        left, right = factors_of(block)
        del factors[block]
        sample.ranks.sum_([left.total, right.total])
        for factor in (left, right):
            refuse_overflow(block.names[0], factor.total.div_(units))
        if old := known.get(block.names[0]):
            rows, columns = old.block.places_in(block)
            left.add_spectrum(old.basis.left, old.values @ cell_sizes(old.basis.right), rows)
            right.add_spectrum(old.basis.right, cell_sizes(old.basis.left) @ old.values, columns)
        bases[block] = Eigenbasis(left.leading()[0], right.leading()[0])
        sample.ranks.share_([bases[block].left, bases[block].right])
    return bases
