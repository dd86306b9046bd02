"""Diagonal importances: the mean over samples of a power of each sample's gradient."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from layerkeep.calling.likelihoods import fisher_columns
from layerkeep.calling.objective import Objective
from layerkeep.calling.prediction import Prediction, working_dtype
from layerkeep.calling.sampling import Indices, Sample
from layerkeep.curvature.gradients.factored import FactoredGradient, add_powers
from layerkeep.curvature.gradients.sample_gradients import SampleGradients, Signal
from layerkeep.system.errors import LayerkeepError, NotFiniteError
from layerkeep.system.progress import tracked


def along(prediction: Prediction, directions: Tensor) -> Tensor:
    """For each sample, a number whose gradient at the scored rows is `directions`."""
    rows, _, owners = prediction.scored
    return rows.new_zeros(prediction.size).index_add(0, owners, (rows * directions).sum(-1))


def sampled_labels(seed: int) -> Signal:
    """The Fisher, from one label a sample drawn from the model's own prediction."""

    def signal(prediction: Prediction, indices: Indices) -> Iterator[Tensor]:
        rows = prediction.scored.rows.detach()
        yield along(prediction, prediction.family.sampled_gradient(rows, prediction.uniforms(seed, indices)))

    return signal


def every_label(prediction: Prediction, indices: Indices) -> Iterator[Tensor]:
    """The exact Fisher, at one backward pass for each output."""
    rows, _, owners = prediction.scored
    if len(owners.unique()) != len(owners):
        raise LayerkeepError(
            "exact=True would take a backward pass for every class at every position of a sample. "
            "Leave it out to draw the labels instead."
        )
    return (along(prediction, column) for column in fisher_columns(prediction.family, rows.detach()))


def data_labels(prediction: Prediction, indices: Indices) -> Iterator[Tensor]:
    """The empirical Fisher."""
    yield prediction.losses()


class DiagonalSums:
    """Σ over samples of |gradient|^power, for the parameters that were reached."""

    def __init__(self, parameters: Mapping[str, Tensor], power: int = 2) -> None:
        self._parameters, self._power = parameters, power
        self._totals: dict[str, Tensor] = {}

    def add(self, name: str, parts: list[FactoredGradient]) -> None:
        add_powers(parts, self._total(name), self._power)

    def means(self, sample: Sample, units: int) -> dict[str, Tensor]:
        """Over all ranks. Call it once."""
        count = total_units(sample, units)
        reached = reached_anywhere(sample, self._totals)
        means = {name: self._total(name) for name in self._parameters if name in reached}
        sample.ranks.sum_(means.values())
        for name, total in means.items():
            total.div_(count)
            refuse_overflow(name, total)
        return means

    def _total(self, name: str) -> Tensor:
        if name not in self._totals:
            parameter = self._parameters[name]
            dtype = working_dtype(parameter.dtype)
            if parameter.ndim > 2:
                # Channels last, the order in which convolutions' sums arrive.
                shape = parameter.movedim(1, -1).shape
                self._totals[name] = torch.zeros(shape, dtype=dtype, device=parameter.device).movedim(-1, 1)
            else:
                self._totals[name] = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
        return self._totals[name]


def mean_gradient_powers(
    objective: Objective, sample: Sample, parameters: Mapping[str, Tensor], signal: Signal, power: int = 2
) -> dict[str, Tensor]:
    """The mean of |gradient|^power over the samples (or scored tokens), for the parameters reached."""
    gradients = SampleGradients(objective, parameters, signal)
    sums = DiagonalSums(parameters, power)
    with sample.ranks.together():
        for chunk in tracked(sample, "Measuring the importance of the weights"):
            for found in gradients(chunk):
                for name, parts in found.items():
                    sums.add(name, parts)
    return sums.means(sample, gradients.units)


def reached_anywhere(sample: Sample, names: Iterable[str]) -> set[str]:
    return {name for reached in sample.ranks.gather(list(names)) for name in reached}


def total_units(sample: Sample, units: int) -> float:
    count = sample.ranks.total(units)
    if count == 0:
        raise LayerkeepError("Every label is -100 or masked, so nothing is scored. Give labelled samples.")
    return count


def refuse_overflow(name: str, values: Tensor) -> None:
    if not values.sum().isfinite():
        raise NotFiniteError(
            f"The gradient of {name!r} is NaN or too large for its type on some sample. "
            "Remove or repair that sample, or measure the model in float32."
        )
