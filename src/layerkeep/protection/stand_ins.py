"""Made-up inputs, on which a budget measures the drift that the quadratic cannot see.

The quadratic takes the outputs to be linear in the weights. Layers that move far together change them in
ways that no layer does alone, and training under a penalty seeks those ways out. Only running the model shows
that. A stand-in is drawn from the mean and covariance of some neighbouring samples, so it is none of them.
"""

from collections.abc import Mapping
from contextlib import suppress
from statistics import fmean

import torch
from torch import Tensor

from layerkeep.calling.batches import (
    Batch,
    batch_size,
    join,
    leaves,
    map_leaves,
    signature,
    take_rows,
    to_device,
)
from layerkeep.calling.measuring import measuring
from layerkeep.calling.objective import Objective
from layerkeep.calling.probes import Probes
from layerkeep.calling.sampling import Sample, draw
from layerkeep.kinds import objective_of
from layerkeep.protection.memory import Memory
from layerkeep.protection.protector import Protector
from layerkeep.protection.terms import corner
from layerkeep.protection.trials import swapped
from layerkeep.system.errors import NotFiniteError
from layerkeep.system.on_demand import present

_STAND_INS, _SOURCES, _NEIGHBOURS, _FEWEST_SOURCES = 128, 256, 64, 16
# Mixtures of larger inputs, such as photos, are too unlike them, and too costly to keep and to run.
_MOST_ELEMENTS = 4096
_LINEAR_SHARE = 0.25  # of a move, at which the outputs are taken to be still linear in it
_UNSEEN_OVER_STAND_INS = 2.5  # the most that was seen: mixtures lie nearer the middle of the data


def record_stand_ins(objective: Objective, sample: Sample, seed: int) -> Probes | None:
    """None for inputs that cannot be mixed, such as tokens."""
    sample = sample.part(0, _SOURCES)
    if sample.size < _FEWEST_SOURCES or not all(sample.ranks.gather(all(_can_mix(c.batch) for c in sample))):
        return None
    own = [(chunk.indices, to_device(chunk.batch, torch.device("cpu"))) for chunk in sample]
    chunks = [chunk for theirs in sample.ranks.gather(own) for chunk in theirs]
    if len({signature(batch) for _, batch in chunks}) > 1:
        return None
    order = torch.cat([torch.as_tensor(indices, device="cpu") for indices, _ in chunks]).argsort()
    mixed = _mixed(take_rows(join([batch for _, batch in chunks]), order.tolist()), seed)
    places = torch.arange(_STAND_INS, device="cpu").split(max(sample.ranks.gather(sample.largest_batch)))
    drawn = draw([take_rows(mixed, part.tolist()) for part in places], None, seed, sample.ranks.size > 1)
    with suppress(NotFiniteError):  # a mixture may lie outside the model's domain
        return Probes.record(objective, drawn, seed) or None
    return None


def nonlinear_drift(protector: Protector, share: float = 1.0) -> float:
    """The drift on the stand-ins after that share of the move, less what the move's beginning foretells."""
    if not (tasks := stand_ins_of(protector)):
        return 0.0
    memory, parameters, drifts = protector.memory, protector.parameters(), []
    with measuring(protector.binding.model):
        for part in (share, share * _LINEAR_SHARE):
            with swapped(parameters, part_of_the_move(memory, parameters, part)):
                drifts.append(fmean(probes.drift(objective) for objective, probes in tasks.values()))
    return _UNSEEN_OVER_STAND_INS * (drifts[0] - drifts[1] / _LINEAR_SHARE**2)


def stand_ins_of(protector: Protector) -> dict[str, tuple[Objective, Probes]]:
    """By task, with the way to call the model on them. A sharded model goes without."""
    found = {}
    for task in () if protector.binding.is_sharded() else protector.memory.tasks:
        if (stand_ins := protector.memory.stand_ins.get(task.name)) is None:
            continue
        if stand_ins.needs_forward and task.name not in protector.forwards:
            protector.binding.warn_once(
                f"{task.name!r} was consolidated with forward=, which a state cannot hold. Without it the "
                "forecast alone is used, which can read low. Give it again: Keeper.load(..., forward=...)."
            )
            continue
        forward = protector.forwards[task.name] if stand_ins.needs_forward else None
        found[task.name] = (
            objective_of(protector.binding.model, forward, task.likelihood),
            stand_ins.measuring,
        )
    return found


@torch.no_grad()
def part_of_the_move(memory: Memory, parameters: Mapping[str, Tensor], share: float) -> dict[str, Tensor]:
    """The weights at that share of their way from the anchors. Of adapters, only those that began at 0."""
    weights: dict[str, Tensor] = {}
    if share == 1:
        return weights
    for term in memory.terms:
        for name, anchor in zip(term.names, term.unpack(present(term.anchor)), strict=True):
            if parameters[name].requires_grad:
                weights[name] = parameters[name].detach().clone()
                part = corner(weights[name], anchor.shape)
                part.copy_(anchor.lerp(part.to(anchor), share))
    fresh = [up for term in memory.adapters if not term.anchor.up.numel() for up, _, _ in term.factors]
    return weights | {name: share * parameters[name] for name in fresh if parameters[name].requires_grad}


def _can_mix(batch: Batch) -> bool:
    """Real numbers, with at most one whole number for each sample in a tensor, as a label is."""
    size, parts = batch_size(batch), leaves(batch, into_entries=False)
    if not all(isinstance(part, Tensor) and part.ndim and len(part) == size for part in parts):
        return False
    real = [part[0].numel() for part in parts if part.is_floating_point()]
    whole = [part[0].numel() for part in parts if not part.is_floating_point()]
    return 0 < sum(real) <= _MOST_ELEMENTS and max(whole, default=1) == 1


def _mixed(batch: Batch, seed: int) -> Batch:
    size, generator = batch_size(batch), torch.Generator().manual_seed(seed % 2**64)
    points = torch.cat(
        [each.reshape(size, -1).double() for each in leaves(batch) if each.is_floating_point()], 1
    )
    centres = points[torch.arange(_STAND_INS, device="cpu") % size]
    groups = torch.cdist(centres, points).topk(min(_NEIGHBOURS, size), largest=False).indices.sort().values
    noise = torch.randn(groups.shape, generator=generator, dtype=torch.float64, device="cpu")
    shares = (noise - noise.mean(1, keepdim=True)) / groups.shape[1] ** 0.5 + 1 / groups.shape[1]
    mixing = points.new_zeros(_STAND_INS, size).scatter_(1, groups, shares)

    def mix(part: Tensor) -> Tensor:
        if not part.is_floating_point():
            return part[groups].long().mode(1).values.to(part.dtype)
        mixture: Tensor = torch.tensordot(mixing, part.double(), 1).to(part.dtype)
        return mixture.clamp(part.amin(0), part.amax(0))

    return map_leaves(mix, batch)
