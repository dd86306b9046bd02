"""The second stage of a repair: a little training towards both models, each on its own inputs."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
from torch import nn
from torch.optim import Adam

from layerkeep.adapters.names import factors_of, is_factor
from layerkeep.assessing.update import Update, Weights
from layerkeep.calling.measuring import measuring
from layerkeep.calling.objective import Objective
from layerkeep.calling.precision import full_precision, widen
from layerkeep.calling.probes import Probes
from layerkeep.repairing.settings import Sizes

_BETAS = (0.8, 0.99)  # for a run of a few dozen steps
_WARM_STEPS = 3


@dataclass
class Distillation:
    update: Update
    objective: Objective
    new: Probes
    """With the tuned model's predictions."""
    old: Probes
    """With the base's predictions."""
    sizes: Sizes
    seed: int

    def run(self, start: Weights, strengths: Sequence[float], steps: int) -> Iterator[tuple[float, Weights]]:
        """Train from `start`, for a share of the steps at each strength. Gives the weights after each."""
        update, model = self.update, self.update.model
        update.hold(update.after)
        trained = {name: update.tensors[name] for name in update.after}
        trained = {name: value for name, value in trained.items() if isinstance(value, nn.Parameter)}
        if not trained:
            return
        update.train_only(trained)
        is_half = any(value.dtype.itemsize < 4 for value in trained.values())
        with full_precision(model, copy_frozen=False) if is_half else nullcontext():
            update.load((name, value.clone()) for name, value in start)
            groups = [{"params": [value], "peak": self._rate(name)} for name, value in trained.items()]
            optimizer, generator = Adam(groups, betas=_BETAS), np.random.default_rng(self.seed)
            new_steps = _in_steps(self.new, self.sizes.new_a_step, generator)
            old_steps = _in_steps(self.old, self.sizes.old_a_step, generator)
            for strength, stage in zip(strengths, np.array_split(range(steps), len(strengths)), strict=True):
                for step in stage.tolist():
                    pace = min((step + 1) / _WARM_STEPS, 1.5 * (stage[-1] + 1 - step) / len(stage), 1)
                    for group in optimizer.param_groups:
                        group["lr"] = float(pace) * group["peak"]
                    with measuring(model):
                        self._backward(next(new_steps), 1, is_half)
                        self._backward(next(old_steps), strength, is_half)
                    nn.utils.clip_grad_norm_(trained.values(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
                if len(stage):
                    yield strength, self._present_weights()

    def _backward(self, probes: Probes, weight: float, is_half: bool) -> None:
        if is_half:
            members = [replace(probe, batch=widen(probe.batch)) for probe in probes.members]
            probes = replace(probes, members=members)
        for _, divergences in probes.divergences(self.objective, as_loss=True):
            if divergences.requires_grad:
                (divergences.sum() * (weight / probes.units)).backward()

    def _rate(self, name: str) -> float:
        """Adam has moved both of an adapter's factors about as far, and the smaller one started at 0."""
        update = self.update
        moves = map(update.after.__getitem__, factors_of(name)) if is_factor(name) else [update.change(name)]
        return self.sizes.rate * min(move.float().square().mean().sqrt().item() for move in moves)

    def _present_weights(self) -> Weights:
        tensors, after = self.update.tensors, self.update.after
        return ((name, tensors[name].detach().to(after[name], copy=True)) for name in after)


def _in_steps(probes: Probes, size: int, generator: np.random.Generator) -> Iterator[Probes]:
    """Without end. Inputs of one shape share a step where they can, and so a forward pass."""
    while True:
        by_kind: dict[Hashable, list[int]] = {}
        for place in generator.permutation(len(probes)).tolist():
            by_kind.setdefault(probes.members[place].kind, []).append(place)
        order = [place for places in by_kind.values() for place in places]
        for start in generator.permutation(np.arange(0, len(order), size)).tolist():
            yield probes.take(order[start : start + size])
