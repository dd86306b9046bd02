"""What an attached Keeper gathers during a task. It is saved too, so a resumed run goes on unchanged."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Progress:
    steps: int = 0
    steps_since_pull: int = 0
    strength: float = 0.0
    """The strength that a budget has arrived at."""
    rates: dict[str, float] = field(default_factory=dict)
    """Each parameter's step sizes since its last pull, summed."""
    tensors: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """By kind, then by parameter."""

    def of_kind(self, kind: str) -> dict[str, Tensor]:
        return self.tensors.setdefault(kind, {})
