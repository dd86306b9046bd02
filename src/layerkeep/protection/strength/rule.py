"""What a step asks of the strength, in the order in which it asks."""

from collections.abc import Callable
from typing import ClassVar

from layerkeep.protection.protector import Protector
from layerkeep.system.distributed import Ranks


class StrengthRule:
    """A rule is made anew for each use, and keeps what it learns in `protector.training`, which is saved."""

    is_searched: ClassVar[bool] = False
    """Whether `search` finds each update's strength. Then all terms wait, and are pulled together."""

    def __init__(self, protector: Protector) -> None:
        self._protector = protector

    @property
    def value(self) -> float:
        """λ at present."""
        return self._protector.training.strength

    def before_step(self, gradient_norm: Callable[[], float]) -> None:
        """The task's gradients are ready. Reading their norm makes the device wait."""

    def search(self, energy_at: Callable[[float], float]) -> float:
        """The strength for this update, given the quadratic that each strength would leave."""
        return self.value

    def after_update(self, ranks: Ranks) -> None:
        """A step is over, and no pull is due."""

    def settle(self) -> None:
        """The weights are about to be evaluated or saved, and no pull is due."""
