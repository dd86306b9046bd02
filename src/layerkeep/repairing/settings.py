"""How much a repair does, for text and for other inputs. benchmarks/repair chose these on validation data."""

from typing import NamedTuple


class Sizes(NamedTuple):
    new_samples: int
    old_samples: int
    solved: tuple[float, ...]
    """The strengths on the solve's front."""
    steps: int
    new_a_step: int
    old_a_step: int
    for_curvature: int
    """How many of the old samples a Keeper is consolidated on. With 0 there is no Keeper."""
    old_weight: float
    """That of the KL divergence on old inputs, over the repair's strength."""
    rate: float
    """Adam's, over the root mean square of a tensor's update. So it suits any length of fine-tuning."""


FOR_TEXT = Sizes(96, 64, (0.1, 0.3, 1.0), 24, 4, 1, for_curvature=32, old_weight=0.5, rate=0.1)
# A step sees enough old samples here: a Keeper doubled the time and changed nothing.
FOR_OTHERS = Sizes(512, 512, (0.1, 0.3, 1.0, 3.0), 48, 16, 16, for_curvature=0, old_weight=1.0, rate=0.03)

DISTILLED = (0.3, 1.0, 3.0)
"""The strengths that the distillation passes through. It starts from the solve at the first."""
