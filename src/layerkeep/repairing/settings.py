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
    rate: float
    """Adam's, over the root mean square of a tensor's update. So it suits any length of fine-tuning."""


FOR_TEXT = Sizes(96, 160, (0.1, 0.3, 1.0), steps=48, new_a_step=4, old_a_step=4, rate=0.1)
FOR_OTHERS = Sizes(512, 512, (0.1, 0.3, 1.0, 3.0), steps=48, new_a_step=16, old_a_step=16, rate=0.03)

DISTILLED = (0.3, 1.0, 3.0)
"""The strengths that the distillation passes through. It starts from the solve at the first."""
