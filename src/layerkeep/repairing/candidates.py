"""The models that a repair tries: solving for them, storing them, and measuring them on held-out inputs."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from layerkeep.adapters.names import factors_of, is_down_factor
from layerkeep.assessing.inputs import NOTHING_SCORED
from layerkeep.assessing.update import Update, Weights
from layerkeep.calling.batch_store import BatchStore
from layerkeep.calling.measuring import measuring
from layerkeep.calling.objective import Objective
from layerkeep.calling.probes import Probes
from layerkeep.calling.sampling import Sample
from layerkeep.repairing.front import Point
from layerkeep.repairing.moments import find_sites, in_groups, measure_moments
from layerkeep.repairing.solve import solve_site
from layerkeep.system.errors import LayerkeepError

_TRIES_FOR_A_BUDGET = 6
_AIM = 0.97  # of a budget
_NEAR_ENOUGH = 0.9

Receipts = dict[str, Any]


class Candidates:
    """Their weights go to a temporary file if they are large, so only one is in memory at a time."""

    def __init__(self, update: Update, objective: Objective, new: Sample, old: Probes, seed: int) -> None:
        self._update, self._objective, self._new, self._old = update, objective, new, old
        self._store = BatchStore()
        self._receipts: list[Receipts | None] = [None]
        self._tuned: Probes | None = None
        update.load(update.after.items())
        if objective.likelihood != "causal-lm":
            with measuring(update.model):
                self._tuned = Probes.record(objective, new, seed)
        self._best, drift = self._loss(), self._drift()
        update.load(update.before.items())
        self._worst = self._loss()
        if self._worst <= self._best:
            raise LayerkeepError(
                f"On the new data the tuned model does no better than the base (a loss of {self._best:.3g} "
                f"against {self._worst:.3g}), so there is no gain to keep. Give the data that it was tuned "
                "on, in the same format, and check that the base comes first."
            )
        self.points = [Point("tuned", 0.0, self._best, 1.0, drift)]

    def weights(self, point: Point) -> Weights:
        receipts = self._receipts[[known is point for known in self.points].index(True)]
        if receipts is None:
            return self._update.after.items()
        return ((name, self._store.get(receipt)) for name, receipt in receipts.items())

    def stored(self, weights: Weights) -> Receipts:
        return {name: self._store.put(value) for name, value in weights}

    def add(self, stage: str, strength: float, receipts: Receipts) -> Point:
        self._update.load((name, self._store.get(receipt)) for name, receipt in receipts.items())
        loss = self._loss()
        point = Point(stage, strength, loss, (self._worst - loss) / (self._worst - self._best), self._drift())
        self.points.append(point)
        self._receipts.append(receipts)
        return point

    def add_solutions(self, new: Sample, old: Sample, strengths: Sequence[float]) -> list[Point]:
        update, objective = self._update, self._objective
        # For an adapter the solve is B A M, so it is A that goes from 0 to the tuned one, while B stays.
        downs = [name for name in update.after if is_down_factor(name)]
        ups = {factors_of(name)[1]: name for name in downs}
        before = update.before | {name: torch.zeros_like(update.after[name]) for name in downs}
        solved: list[Receipts] = [{} for _ in strengths]
        sites = find_sites(objective, new.first(1).batch, update.after.keys() - ups.keys())
        for group in in_groups(sites, copies=2):
            update.load(update.after.items())
            of_new = measure_moments(objective, new, group)
            update.load(update.before.items())
            of_old = measure_moments(objective, old, group)
            for site in group:
                moments = of_new.pop(0), of_old.pop(0)
                for strength, receipts in zip(strengths, solved, strict=True):
                    found = solve_site(
                        update.model, site.paths, moments, (1, strength), (update.after, before)
                    )
                    receipts |= self.stored(found)
        for strength, receipts in zip(strengths, solved, strict=True):
            receipts |= self.stored((up, update.after[up]) for up, down in ups.items() if down in receipts)
            # What the solve does not know gets what it gives where both kinds of input are alike.
            rest = [(name, value) for name, value in update.after.items() if name not in receipts]
            receipts |= self.stored(update.scaled(rest, 1 / (1 + strength)))
        return [self.add("solve", *pair) for pair in zip(strengths, solved, strict=True)]

    def add_scaled_to(self, budget: float) -> None:
        """Shrink the update of the nearest model that passes the budget, until it just meets it."""
        over = [point for point in self.points if point.drift > budget]
        if not over:
            return
        source = max(over, key=lambda point: point.gain * math.sqrt(budget / point.drift))
        share, drift = 1.0, source.drift
        for _ in range(_TRIES_FOR_A_BUDGET):
            share = min(1.0, share * math.sqrt(_AIM * budget / max(drift, 1e-12)))  # drift is about quadratic
            weights = self.stored(self._update.scaled(self.weights(source), share))
            drift = self.add("scaled", source.strength, weights).drift
            if _NEAR_ENOUGH * budget <= drift <= budget:
                return

    def _drift(self) -> float:
        with measuring(self._update.model):
            return self._old.drift(self._objective)

    def _loss(self) -> float:
        with measuring(self._update.model), torch.no_grad():
            if self._tuned is not None:
                return self._tuned.drift(self._objective)
            total, units = 0.0, 0
            for chunk in self._new:
                prediction = self._objective.predict(chunk.batch)
                total, units = total + prediction.losses().sum().item(), units + prediction.units
        if not units:
            raise LayerkeepError(NOTHING_SCORED)
        return total / units
