"""A strength that adapts, so that the drift stays within a budget."""

import math
from collections.abc import Callable
from functools import partial

from layerkeep.protection.forecast import energy_by_layer, forecast_drift
from layerkeep.protection.stand_ins import nonlinear_drift, part_of_the_move
from layerkeep.protection.strength.rule import StrengthRule
from layerkeep.protection.trials import swapped
from layerkeep.system.distributed import Ranks
from layerkeep.system.errors import LayerkeepError

# Held at a limit, training seeks out what the quadratic underrates, so the limit keeps a margin.
_LIMIT = 0.7
_MEASURED_LIMIT = 0.9
_SHORT_MOVE = 0.1  # of the budget
_NOTCH, _POWER_OF_THE_MOVE, _MOST_STEPS_BACK = 0.98, 4, 12
_AIM = 0.9  # of the limit
_FASTEST_RETURN = 0.9  # of the drift after the last update
_WEAKEST = 1e-3
_STRONGEST = 1e12
_STEPS_BETWEEN_MEASUREMENTS = 4
_PROBES_A_MEASUREMENT = 8
_NEWEST_SHARE = 0.4


class Budget(StrengthRule):
    """The strength starts at 0 and sinks back to 0 while there is room, so a loose budget changes nothing."""

    is_searched = True

    def before_step(self, gradient_norm: Callable[[], float]) -> None:
        self._protector.warn_of_unseen_drift()

    def search(self, energy_at: Callable[[float], float]) -> float:
        """About the least strength that meets the budget."""
        protector = self._protector
        training, state, budget = protector.training, protector.training.budget, self._budget
        factor = state.drift_factor or protector.memory.drift_factor
        limit = aim = (_LIMIT if state.drift_factor is None else _MEASURED_LIMIT) * budget
        is_gradual = bool(protector.memory.probes or protector.memory.adapters)
        if is_gradual:
            # A measurement may show an excess that one update cannot undo, at whatever strength.
            limit = max(limit, _FASTEST_RETURN * factor * state.energy)
        strength, growth = training.strength, 1.5
        while factor * (energy := energy_at(strength)) > limit and strength < _STRONGEST:
            strength, growth = max(strength * growth, _WEAKEST), min(growth * 1.2, 4.0)

        # Sinking back from the strongest would take dozens of steps, in which nothing is learned.
        following = max(4 * training.strength, 1.0) if is_gradual and strength >= _STRONGEST else strength
        following *= min(max(factor * energy / (_AIM * aim), 0.5), 1.1)
        training.strength = min(following, _STRONGEST) if following >= _WEAKEST else 0.0
        state.energy = energy
        if factor * energy > max(budget, limit):
            raise LayerkeepError(
                "The budget cannot be met: the drift is in layers that the schedule weighs 0 or that "
                "this optimizer does not hold. Protect those layers, or raise the budget."
            )
        return strength

    def after_update(self, ranks: Ranks) -> None:
        self._limit_nonlinear_drift(ranks)
        self._measure_drift_factor(ranks)

    def settle(self) -> None:
        """Between measurements, the drift may have passed the budget. What is saved must not."""
        protector, ranks = self._protector, Ranks()

        def drift_on_probes(share: float) -> float:
            parameters = protector.parameters()
            with swapped(parameters, part_of_the_move(protector.memory, parameters, share)):
                return forecast_drift(protector).total

        self._limit_nonlinear_drift(ranks)
        if protector.memory.probes and not protector.binding.is_sharded():
            self._step_back(drift_on_probes, self._budget, ranks)

    @property
    def _budget(self) -> float:
        return self._protector.settings.budget or 0.0

    def _limit_nonlinear_drift(self, ranks: Ranks) -> None:
        """Only a move that the penalty has shaped, or a long one, can hide from the quadratic."""
        memory, training = self._protector.memory, self._protector.training
        is_long = memory.drift_factor * training.budget.energy > _SHORT_MOVE * self._budget
        if memory.stand_ins and (training.strength > 0 or is_long):
            self._step_back(partial(nonlinear_drift, self._protector), _LIMIT * self._budget, ranks)

    def _step_back(self, drift_at: Callable[[float], float], limit: float, ranks: Ranks) -> None:
        """Take back a share of the whole move, which works for drift that no strength can hold."""
        share, parameters = 1.0, self._protector.parameters()
        for _ in range(_MOST_STEPS_BACK):
            if (drift := ranks.gather(drift_at(share))[0]) <= limit:
                for name, weights in part_of_the_move(self._protector.memory, parameters, share).items():
                    parameters[name].detach().copy_(weights)
                return
            # In whole notches, so that ranks whose arithmetic differs arrive at the same weights.
            share *= _NOTCH ** math.ceil(math.log(max(1e-3, limit / drift), _NOTCH) / _POWER_OF_THE_MOVE)
        raise LayerkeepError(
            f"The budget cannot be met: taking the update back leaves a drift of {drift:.3g} nats, so it "
            "comes from weights that the Keeper does not hold. Freeze those, or raise the budget."
        )

    def _measure_drift_factor(self, ranks: Ranks) -> None:
        """Every few steps, set the quadratic against the drift on a few probes, which come in turns."""
        protector = self._protector
        steps, state = protector.training.steps, protector.training.budget
        if not protector.memory.probes or steps > _STEPS_BETWEEN_MEASUREMENTS > steps - state.measured_at:
            return
        first = state.measurements * _PROBES_A_MEASUREMENT
        # Every rank must arrive at the same strength, also where its arithmetic is not repeatable.
        drift = ranks.total(forecast_drift(protector, _PROBES_A_MEASUREMENT, first).total) / ranks.size
        energy = sum(energy_by_layer(protector.memory, protector.parameters()).values())
        state.measured_at, state.measurements = steps, state.measurements + 1
        if drift > 0 and energy > 0:
            last = state.drift_factor or drift / energy
            state.drift_factor = last + _NEWEST_SHARE * (drift / energy - last)
