"""Measuring how a deep network drifts on samples that it has not seen, from those that it has.

A network is steadier on the samples that it was fitted to than on others. Noise in its weights undoes that
fit, for any kind of input, so the trial move starts from a noisy copy. It imitates a step of Adam, which
moves the layers in concert.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from layerkeep.calling.objective import Objective
from layerkeep.calling.sampling import Sample
from layerkeep.protection.terms import Term, count_blocks
from layerkeep.protection.trials import normal_noise, random_gradient, stepped, swapped, true_drift
from layerkeep.system.errors import LayerkeepError, warn
from layerkeep.system.sharding.lending import kept_like

# Up to here, √L is within a factor of 3 of any coupling between L blocks.
_MOST_SHALLOW_BLOCKS = 9
_NOISE_DRIFT = 0.3  # nats
_FIRST_NOISE, _MOST_NOISE = 0.25, 1.0  # as shares of each weight
_NOISE_ROUNDS = 3
_TRIAL_DRIFT = 0.05  # nats
_PULLING, _SIZING, _AIMING, _WATCHING = 32, 48, 16, 96  # samples
_MOST_UNCERTAINTY_GAINED = 30
_MARGIN_OF_A_BUDGET = 3  # where that much is gained


def in_concert(energies: Iterable[float]) -> float:
    """The drift of terms whose changes to the outputs all agree, given the drift of each alone."""
    return sum(math.sqrt(max(energy, 0)) for energy in energies) ** 2


def concert_drift(energies: Iterable[float], factor: float, is_gaussian: bool) -> float:
    """Between classes, the KL divergence grows as the square of a small change, but as a large one itself."""
    drift = factor * in_concert(energies)
    return drift if is_gaussian else 2 * drift / (1 + math.sqrt(1 + 2 * drift))


def concert_factor(
    objective: Objective,
    sample: Sample,
    terms: Sequence[Term],
    parameters: Mapping[str, Tensor],
    seed: int,
    has_budget: bool,
) -> float | None:
    """True KL over `in_concert`, or None for a shallow network and where it cannot be measured."""
    if count_blocks(terms) <= _MOST_SHALLOW_BLOCKS or objective.likelihood is None:
        return None
    trials = _Trials(objective, sample, terms, parameters)
    try:
        noise = trials.noise_size(seed)
        # A step would exploit the noise that it was found under, so it is watched under another draw.
        with swapped(parameters, stepped(parameters, trials.noise(seed + 1), noise)):
            step = trials.adam_step(seed)
        with swapped(parameters, stepped(parameters, trials.noise(seed), noise)):
            ratio, uncertainty = trials.ratio(step), trials.mean_uncertainty()
    except LayerkeepError:
        return None  # The trial overflowed on some rank. The model's own outputs are finite.
    if uncertainty <= _MOST_UNCERTAINTY_GAINED * trials.mean_uncertainty():
        return ratio
    warn(
        "The model fits this data so closely that it says little about unseen samples. The forecast can be "
        "off by more than 3 times, and a budget keeps a wide margin. Check on data that the model was not "
        "trained on, which consolidate() takes as probes=."
    )
    return ratio and ratio * (_MARGIN_OF_A_BUDGET if has_budget else 1)


@dataclass
class _Trials:
    """Every method starts from the weights that the parameters hold when it is called."""

    objective: Objective
    sample: Sample
    terms: Sequence[Term]
    parameters: Mapping[str, Tensor]

    def noise(self, seed: int) -> dict[str, Tensor]:
        """Each matrix's weights times standard normal numbers, the same on any rank and device."""
        weights = {name: self.parameters[name].data for term in self.terms for name in term.names}
        noise = normal_noise(weights, [name for name, weight in weights.items() if weight.ndim > 1], seed)
        return {name: kept_like(weights[name] * numbers, weights[name]) for name, numbers in noise}

    def noise_size(self, seed: int) -> float:
        """The share of that noise that changes the predictions by about `_NOISE_DRIFT`."""
        noise, size = self.noise(seed), _FIRST_NOISE
        for _ in range(_NOISE_ROUNDS):
            drift = self._drift(stepped(self.parameters, noise, size), _SIZING)
            # At this distance the drift grows about as the cube of the noise.
            change = (_NOISE_DRIFT / drift) ** (1 / 3) if drift > 0 else math.inf
            size = min(size * min(max(change, 0.25), 2), _MOST_NOISE)
        return size

    def adam_step(self, seed: int) -> dict[str, Tensor]:
        """The signs of a gradient towards random labels, on other samples than watch where there are any."""
        part = self.sample.part(max(0, self.sample.size - _PULLING), self.sample.size)
        gradients = random_gradient(self.objective, part, self.terms, self.parameters, seed)
        count = sum(gradient.numel() for gradient in gradients.values())
        # Like Adam's ε, this keeps rounding errors from becoming whole steps.
        least = 1e-4 * math.sqrt(_squared_norm(gradients) / count) or 1.0
        return {name: gradient.div_(gradient.abs() + least) for name, gradient in gradients.items()}

    def ratio(self, direction: Mapping[str, Tensor]) -> float | None:
        """True KL over `in_concert`, after a move that drifts by about `_TRIAL_DRIFT`."""
        size = in_concert(_energies(direction, self.terms))
        if not 0 < size < math.inf:
            return None
        length = math.sqrt(_TRIAL_DRIFT / size)
        drift = self._drift(stepped(self.parameters, direction, length), _AIMING)
        if not drift > 0:
            return None
        weights = stepped(self.parameters, direction, length * math.sqrt(_TRIAL_DRIFT / drift))
        # Half precision rounds part of the move away.
        size = in_concert(
            term.energy(term.read(weights) - term.read(self.parameters), term.values).item()
            for term in self.terms
        )
        drift = self._drift(weights, _WATCHING)
        return drift / size if 0 < size < math.inf and 0 < drift < math.inf else None

    @torch.no_grad()
    def mean_uncertainty(self) -> float:
        total, count, ranks = 0.0, 0, self.sample.ranks
        with ranks.together():
            for chunk in self.sample.part(0, _SIZING):
                prediction = self.objective.predict(chunk.batch)
                shares = prediction.family.uncertainty(prediction.scored.rows)
                total, count = total + shares.sum().item(), count + shares.numel()
        return ranks.total(total) / max(ranks.total(count), 1)

    def _drift(self, weights: Mapping[str, Tensor], samples: int) -> float:
        return true_drift(self.objective, self.sample.part(0, samples), self.parameters, weights)


def _energies(direction: Mapping[str, Tensor], terms: Sequence[Term]) -> list[float]:
    return [term.energy(term.read(direction), term.values).item() for term in terms]


def _squared_norm(tensors: Mapping[str, Tensor]) -> float:
    return sum(torch.linalg.vector_norm(tensor).item() ** 2 for tensor in tensors.values())
