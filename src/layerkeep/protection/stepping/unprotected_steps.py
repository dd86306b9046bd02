"""Refusing protected weights that are trained, but not by the attached optimizer's `step()`."""

from collections.abc import Collection
from contextlib import suppress
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from layerkeep.adapters.layers import is_readable
from layerkeep.protection.fingerprints import Fingerprint
from layerkeep.protection.protector import Protector
from layerkeep.protection.stepping.hooks import held_ids, is_hooked, is_stepping
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.user_text import quoted_listing

_FIRST_LOOK, _STEPS_BETWEEN_LOOKS = 4, 64


class UnprotectedSteps:
    """Other optimizers are seen as they step. Whatever else moves a weight shows in its values."""

    def __init__(self, protector: Protector, optimizer: Optimizer) -> None:
        self._protector, self._optimizer = protector, optimizer
        self._steps = self._steps_at_last_start = 0
        self._start: list[tuple[str, Tensor, Fingerprint]] = []
        self._others: WeakKeyDictionary[Optimizer, tuple[int, int]] = WeakKeyDictionary()
        self._entered: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()

    def start(self, trust_weights: bool = False, ignored: Collection[int] = ()) -> None:
        """Count from the present weights, or from those that the next step finds."""
        self._steps_at_last_start = self._steps
        protected = {} if trust_weights else self._protected()
        for name in self._protector.training.pulls.rates:  # the update that is due will move these
            protected.pop(name, None)
        self._start = [
            (name, value, Fingerprint.of(value))
            for name, value in protected.items()
            if is_readable(value) and id(value) not in ignored
        ]

    def count_step(self) -> None:
        steps = self._steps - self._steps_at_last_start
        if steps == 0:
            self.start(ignored=held_ids(self._optimizer))  # a checkpoint may have been loaded since
        elif steps % _STEPS_BETWEEN_LOOKS == _FIRST_LOOK:
            self.look()
        self._steps += 1

    def look(self) -> None:
        has_stepped = self._steps > 0
        held = held_ids(self._optimizer) if has_stepped else set()
        moved = {
            name: value
            for name, value, before in self._start
            if value.requires_grad and id(value) not in held and before.differs_from(value)
        }
        if not moved or (has_stepped and any(map(is_hooked, self._entered))):
            return
        self._start = []
        message = _outside_training(list(moved))
        if not has_stepped:
            message = (
                f"{quoted_listing(list(moved))}: moved, although the attached optimizer's step() was never "
                "called, so unprotected. Attach to the optimizer that steps, or use keeper.penalty()."
            )
        if any(value.grad is not None for value in moved.values()):
            raise LayerkeepError(message)
        self._protector.binding.warn_once(message)  # without gradients, they may only have been loaded

    def before_other(self, other: Optimizer) -> None:
        if other is not self._optimizer:
            self._entered[other] = self._steps

    def after_other(self, other: Optimizer) -> None:
        if is_hooked(other) or is_stepping(self._optimizer):
            return
        stepped = {
            id(value) for group in other.param_groups for value in group["params"] if value.grad is not None
        }
        if self._entered.get(other) != self._steps:  # it wraps the attached one
            stepped -= held_ids(self._optimizer)
        if self._others.get(other) != (mark := (id(self._protector.memory), len(stepped))):
            if names := [name for name, value in self._protected().items() if id(value) in stepped]:
                self._start = []  # it has been said
                raise LayerkeepError(_outside_training(names))
            self._others[other] = mark

    def _protected(self) -> dict[str, Tensor]:
        with suppress(LayerkeepError):  # a model that no longer fits is named at the attached step
            parameters = self._protector.parameters()
            if not self._protector.settings.method.is_quadratic:
                return {name: value for name, value in parameters.items() if value.requires_grad}
            return {name: parameters[name] for name in self._protector.memory.protected_names()}
        return {}


def _outside_training(names: list[str]) -> str:
    return (
        f"{quoted_listing(names)}: trained outside the attached optimizer, so unprotected. If that has been "
        "replaced, attach to the new one. With several optimizers, add keeper.penalty() to the loss in place "
        "of attach(). To train without protection, call keeper.close()."
    )
