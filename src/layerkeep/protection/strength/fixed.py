"""A strength that stays as it is: the user's, or a default that the first consolidation settles."""

import math
from collections.abc import Callable
from dataclasses import replace

from layerkeep.protection.memory import Memory
from layerkeep.protection.settings import KeeperSettings
from layerkeep.protection.strength.rule import StrengthRule

# Layers that change the outputs together each pay for only their part, so a deeper model needs more.
_STRENGTH_A_BLOCK = 0.5
# A language model's tasks share their outputs, so it learns nothing new without some drift on the old.
_LANGUAGE_MODEL_SHARE = 0.08
_LANGUAGE_MODEL_STRENGTH = 1.0
_LANGUAGE_MODEL_STRENGTH_WITH_KL_TERM = 0.3
# They suit gradients that are clipped at a norm of 1, which rounding may leave a little longer.
_CLIPPED_NORM = 1.05


class Fixed(StrengthRule):
    @property
    def value(self) -> float:
        settings = self._protector.settings
        return settings.method.default_strength if settings.strength is None else settings.strength

    def before_step(self, gradient_norm: Callable[[], float]) -> None:
        """Gradients that are longer than clipped ones push harder, and need a penalty to match."""
        settings = self._protector.settings
        if settings.awaits_gradient and 0 < (norm := gradient_norm()) < math.inf:
            factor = norm if norm > _CLIPPED_NORM else 1.0
            self._protector.settings = settings.with_amount(strength=self.value * factor)


def with_default_strength(settings: KeeperSettings, memory: Memory) -> KeeperSettings:
    """A given strength or budget stays."""
    if not memory.tasks or settings.strength is not None or settings.budget is not None:
        return settings
    if memory.blocks and memory.tasks[0].likelihood == "causal-lm":
        has_kl_term = settings.distillation and memory.has_training_probes
        strength = _LANGUAGE_MODEL_STRENGTH_WITH_KL_TERM if has_kl_term else _LANGUAGE_MODEL_STRENGTH
        depth = max(1, _LANGUAGE_MODEL_SHARE * _STRENGTH_A_BLOCK * memory.blocks)
        return replace(settings, strength=strength * depth, awaits_gradient=True)
    strength = max(settings.method.default_strength, _STRENGTH_A_BLOCK * memory.blocks)
    return replace(settings, strength=strength)
