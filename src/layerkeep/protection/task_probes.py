"""A task's probes: which samples become them, and which of those measure or are trained on."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import NamedTuple

from layerkeep.calling.batches import Batch
from layerkeep.calling.objective import Objective
from layerkeep.calling.probes import DealtProbes, Probes
from layerkeep.calling.sampling import Sample, draw
from layerkeep.kinds.stand_ins import StandIns
from layerkeep.system.checks import check_count
from layerkeep.system.errors import LayerkeepError

_MOST_FOR_MEASURING = 256


@dataclass(frozen=True)
class TaskProbes:
    measuring: Probes
    """These never shaped the importance and are never trained on, so the drift on them is not flattered."""
    training: Probes
    needs_forward: bool
    """Whether they were run through `forward=`, which a state cannot hold."""
    key: str | None = None
    """What locks the private ones in a state that is shared."""

    @property
    def public(self) -> "TaskProbes":
        measuring, training = (
            replace(each, members=[probe for probe in each.members if not probe.is_private])
            for each in (self.measuring.whole(), self.training.whole())
        )
        return TaskProbes(measuring, training, self.needs_forward)

    def recorded_again(self, objective: Objective, seed: int, keep_targets: bool) -> "TaskProbes":
        measuring, training = self.measuring.whole(), self.training.whole()
        training = training if keep_targets else training.recorded_again(objective, seed)
        return replace(self, measuring=measuring.recorded_again(objective, seed), training=training)

    def dealt(self) -> "TaskProbes":
        """With only this rank's share of them."""
        if isinstance(self.measuring, DealtProbes):
            return self
        return replace(self, measuring=DealtProbes.of(self.measuring), training=DealtProbes.of(self.training))


class Split(NamedTuple):
    """The drawn samples, by what they are for."""

    importance: Sample | None
    measuring: Sample | None = None
    training: Sample | None = None
    written: StandIns | None = None
    """What the probes were drawn from, if it stands in for old data."""

    def within(self, objective: Objective) -> "Split":
        """In chunks whose outputs are small enough to be held several times over."""
        importance, measuring, training = (
            sample and objective.in_small_chunks(sample) for sample in self[:3]
        )
        if importance is None:  # curvature holds them twice as often as probes do
            measuring, training = (
                each and replace(each, most_elements=each.most_elements and 2 * each.most_elements)
                for each in (measuring, training)
            )
        return Split(importance, measuring, training, self.written)

    def record(self, objective: Objective, seed: int, needs_forward: bool) -> TaskProbes | None:
        if self.measuring is None:
            return None
        measuring = Probes.record(objective, self.measuring, seed)
        if not measuring:
            raise LayerkeepError("Every label of the probes is -100 or masked. Give probes that are scored.")
        training = Probes.record(objective, self.training, seed) if self.training else Probes()
        if self.written is None:
            return TaskProbes(measuring, training, needs_forward)
        measuring, training = self.written.finish(measuring, False), self.written.finish(training, True)
        return TaskProbes(measuring, training, needs_forward, self.written.key)


def split_data(
    data: Iterable[Batch] | None,
    probes: int | Iterable[Batch] | None,
    samples: int | None,
    seed: int,
    distributed: bool,
    is_quadratic: bool,
) -> Split:
    """Without a quadratic there is no importance to measure."""
    split = _split(data, probes, samples, seed, distributed)
    if not (is_quadratic or split.training):
        raise LayerkeepError(
            "importance='probes' has no probes to train on. Give near=, lk.self_generated(...) with more "
            "samples, or probes=."
        )
    source = probes if isinstance(probes, Iterable) else data
    written = source if isinstance(source, StandIns) else None
    return split._replace(importance=split.importance if is_quadratic else None, written=written)


def _split(
    data: Iterable[Batch] | None,
    probes: int | Iterable[Batch] | None,
    samples: int | None,
    seed: int,
    distributed: bool,
) -> Split:
    def drawn(batches: Iterable[Batch] | None, more: int = 0) -> Sample | None:
        count = samples + more if isinstance(samples, int) and samples > 0 and more else samples
        return None if batches is None else draw(batches, count, seed, distributed)

    if probes is None:
        if not isinstance(data, StandIns) or not data.held_out:
            return Split(drawn(data))
        held_out, written = (draw(part, None, seed, distributed) for part in (data.held_out, data.written))
        return Split(drawn([*data.written, *data.own]), held_out, written)
    if isinstance(probes, Iterable) and not isinstance(probes, Integral):
        if probes is data:
            raise LayerkeepError(
                "The probes are the data itself, so the drift on them would read too low. Give other "
                "samples, such as validation data, or a number of samples to set aside."
            )
        return Split(drawn(data), *_halves(draw(probes, samples, seed, distributed), None))
    check_count("probes", probes, 0)
    count = int(probes)
    whole = drawn(data, count)
    if count == 0:
        return Split(whole)
    if whole is None or whole.size <= count:
        raise LayerkeepError(
            f"probes={count} are set aside from the data, which has {whole.size if whole else 'no'} samples. "
            "Ask for fewer, or give the probes as batches of their own."
        )
    return Split(whole.part(count, whole.size), *_halves(whole, count))


def _halves(sample: Sample, count: int | None) -> tuple[Sample, Sample]:
    count = count or sample.size
    measuring = min((count + 1) // 2, _MOST_FOR_MEASURING)
    return sample.part(0, measuring), sample.part(measuring, count)
