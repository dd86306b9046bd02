"""The old inputs of a repair, given or stood in for, with the base's predictions on them."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import nn

from layerkeep.assessing import inputs
from layerkeep.calling.batches import Batch
from layerkeep.calling.measuring import measuring
from layerkeep.calling.objective import Forward, Objective
from layerkeep.calling.probes import Probes
from layerkeep.calling.sampling import Sample
from layerkeep.kinds import kind_of
from layerkeep.kinds.stand_ins import StandIns
from layerkeep.system.errors import LayerkeepError

_HELD_OUT_SHARE = 1 / 5


class OldInputs(NamedTuple):
    fitted: Sample
    """What the solve takes its moments from."""
    targets: Callable[[], Probes]
    """What the distillation trains on. They are recorded only if it runs."""
    held_out: Probes
    """What the drift is measured on."""


def old_inputs(
    base: nn.Module,
    given: Iterable[Batch] | None,
    new: Sample,
    tokenizer: Any,
    samples: int,
    seed: int,
    forward: Forward | None,
    likelihood: str | None,
) -> OldInputs:
    near = (chunk.batch for chunk in new)
    data = (
        kind_of(base, likelihood).stand_in(base, tokenizer, samples, seed, near) if given is None else given
    )
    objective, sample = inputs.drawn(base, data, samples, seed, forward, likelihood)
    held_out, fitted = split("old", sample)

    def probes(part: Sample, for_training: bool) -> Probes:
        found = recorded(objective, part, seed)
        return data.finish(found, for_training) if isinstance(data, StandIns) else found

    return OldInputs(fitted, lambda: probes(fitted, True), probes(held_out, False))


def split(role: str, sample: Sample) -> tuple[Sample, Sample]:
    """The samples that measure, and those that are fitted."""
    if sample.size < 2:
        raise LayerkeepError(f"The {role} data has one sample, and one has to be held out. Give more.")
    held_out = max(1, round(_HELD_OUT_SHARE * sample.size))
    return sample.part(0, held_out), sample.part(held_out, sample.size)


def recorded(objective: Objective, sample: Sample, seed: int) -> Probes:
    with measuring(objective.model):
        probes = Probes.record(objective, sample, seed)
    if not probes:
        raise LayerkeepError(inputs.NOTHING_SCORED)
    return probes
