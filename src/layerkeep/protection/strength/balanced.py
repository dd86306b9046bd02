"""A strength that sets itself: the KL term's gradient is kept at a share of the length of the task's.

So it suits any depth, any loss and any clipping, and has no constant that was fitted to a model's size.
"""

import torch
from torch import Tensor

from layerkeep.protection.settings import DEFAULT_DISTILLATION
from layerkeep.protection.strength.fixed import Fixed
from layerkeep.system.on_demand import present

_SHARE = 0.8
_FOCUS = 0.5
_MEMORY = 0.95  # a step, in the running mean
_FLOOR = 1e-3  # so that rounding is not magnified while nothing has drifted
_TASK = "task"


class Balanced(Fixed):
    fewest_probes = 3

    def kl_weight(self, is_alone: bool) -> float:
        return float(self._share > 0)

    def kl_loss(self, divergences: Tensor) -> Tensor:
        """An answer is lost at the few tokens that change most, so those count more."""
        return (divergences.detach().clamp(min=0) ** _FOCUS * divergences).sum()

    def kl_factor(self, task_norm: Tensor, kl_norm: Tensor) -> Tensor:
        """The task's length is a running one, so the term goes on where one batch is already learned."""
        stored = self._protector.training.squared_norms
        square = task_norm.to(kl_norm.device).float().square()
        newest = torch.stack([square, torch.ones_like(square)])
        earlier = present(stored[_TASK]).to(newest) if stored else torch.zeros_like(newest)
        total, count = stored[_TASK] = torch.where(square.isfinite(), _MEMORY * earlier + newest, earlier)
        return self._share * torch.sqrt(total / count) / (kl_norm + _FLOOR)

    @property
    def _share(self) -> float:
        return _SHARE * self.value * self._protector.settings.distillation / DEFAULT_DISTILLATION
