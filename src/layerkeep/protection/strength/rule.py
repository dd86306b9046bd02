"""What a step asks of the strength, in the order in which it asks."""

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor

from layerkeep.protection.protector import Protector
from layerkeep.system.distributed import Ranks

# At a minimiser the two gradients cancel, so this limit only keeps a large weight from overshooting.
_LARGEST_OVER_TASK_GRADIENT = 2.0


class StrengthRule:
    """A rule is made anew for each use, and keeps what it learns in `protector.training`, which is saved."""

    is_searched: ClassVar[bool] = False
    """Whether `search` finds each update's strength. Then all terms wait, and are pulled together."""
    fewest_probes: ClassVar[int] = 1
    """That the KL term takes in a step."""

    def __init__(self, protector: Protector) -> None:
        self._protector = protector

    @property
    def value(self) -> float:
        """λ at present."""
        return self._protector.training.strength

    def kl_weight(self, is_alone: bool) -> float:
        """Where the quadratic is missing, the term has to do all of the work."""
        share = self._protector.settings.distillation
        return self.value * (max(share, 1) if share and is_alone else share)

    def kl_loss(self, divergences: Tensor) -> Tensor:
        """From the divergence of each sample or token."""
        return divergences.sum()

    def kl_factor(self, task_norm: Tensor, kl_norm: Tensor) -> Tensor:
        """On the KL term's weighted gradient, given its length and that of the task's."""
        return (_LARGEST_OVER_TASK_GRADIENT * task_norm / kl_norm).clamp(max=1)

    def before_step(self, gradient_norm: Callable[[], float]) -> None:
        """The task's gradients are ready. Reading their norm makes the device wait."""

    def search(self, energy_at: Callable[[float], float]) -> float:
        """The strength for this update, given the quadratic that each strength would leave."""
        return self.value

    def after_update(self, ranks: Ranks) -> None:
        """A step is over, and no pull is due."""

    def settle(self) -> None:
        """The weights are about to be evaluated or saved, and no pull is due."""
