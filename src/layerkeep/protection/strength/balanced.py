"""A strength that sets itself: the KL term's gradient is kept at a share of the length of the task's.

So it suits any depth, any loss and any clipping, and has no constant that was fitted to a model's size.
"""

import torch
from torch import Tensor

from layerkeep.protection.settings import DEFAULT_DISTILLATION
from layerkeep.protection.strength.fixed import Fixed
from layerkeep.system.on_demand import present

_SHARE = 0.5
_MEMORY = 0.95  # a step, in the running sums
_FOCUS = 0.5
_FLOOR = 1e-6  # so that rounding is not magnified while nothing has drifted


class Balanced(Fixed):
    fewest_probes = 4

    def kl_weight(self, is_alone: bool) -> float:
        return float(self._share > 0)

    def kl_loss(self, divergences: Tensor) -> Tensor:
        """An answer is lost at the few tokens that change most, so those count more."""
        return (divergences.detach().clamp(min=0) ** _FOCUS * divergences).sum()

    def kl_factor(self, task_norm: Tensor, kl_norm: Tensor) -> Tensor:
        sums = self._protector.training.squared_norms
        squares = torch.stack([task_norm.to(kl_norm.device).float(), kl_norm.float()]).square()
        earlier = present(sums["task and kl"]).to(squares) if sums else torch.zeros_like(squares)
        is_finite = squares.isfinite().all()
        task, kl = sums["task and kl"] = torch.where(is_finite, _MEMORY * earlier + squares, earlier)
        return is_finite * self._share * (task / (kl + _FLOOR)).sqrt()

    @property
    def _share(self) -> float:
        return _SHARE * self.value * self._protector.settings.distillation / DEFAULT_DISTILLATION
