"""Noticing weights that are replaced between an optimizer's steps, say by a checkpoint or an average."""

from collections.abc import Mapping

from torch import Tensor

from layerkeep.protection.fingerprints import STEPS_BETWEEN_READS, few_elements
from layerkeep.protection.forecast import energy_by_layer
from layerkeep.protection.protector import Protector
from layerkeep.protection.training_state import TrainingState
from layerkeep.system.devices import is_host

_STEPS_IN_A_ROW = 3


class OutsideChanges:
    """What the training state has gathered for such weights is forgotten."""

    def __init__(self, protector: Protector) -> None:
        self._protector, self._has_stepped = protector, False
        self.forget()

    def forget(self) -> None:
        """Trust whatever weights the next step finds."""
        self._versions: dict[str, tuple[Tensor, int]] = {}
        self._sentinel: tuple[Tensor, Tensor] | None = None
        self._steps = self._streak = 0
        self._unread_streak: Tensor | int = 0
        self.unread: Tensor | None = None
        """On an accelerator, a flag for a change through `.data` that the host has not yet been told of."""

    def watch(self, parameters: Mapping[str, Tensor], with_sentinel: bool = True) -> None:
        """Take the trainable parameters as they are now.

        Torch does not count a change through `.data`, so one weight, the sentinel, stands for all the others.
        """
        self._versions = {
            name: (value, _version(value)) for name, value in parameters.items() if value.requires_grad
        }
        pulls = self._protector.training.pulls
        moving = pulls.solution or pulls.rates or pulls.force
        weights = [parameters[name] for name in moving if with_sentinel and name in parameters]
        # A sharded weight is gathered to be read, so it is the smallest matrix.
        weight = min(weights, key=lambda value: (value.ndim < 2, value.numel()), default=None)
        self._sentinel = None if weight is None else (weight, few_elements(weight))

    def notice_before_step(self) -> None:
        protector = self._protector
        if (changed := self._count_step()) and not self._were_put_back():
            protector.binding.adapters.recall(protector.memory, protector.training.pulls.solution)
            protector.model_check.look_again()
            if not self._restart_if_back_at_the_start():
                protector.training.pulls.drop(changed)
        elif not self._has_stepped:
            self._restart_if_back_at_the_start()
        self._has_stepped = True

    def notice_since_step(self) -> bool:
        """The update that is due belongs to the weights that were replaced, say by the best epoch's."""
        if were_replaced := bool((changed := self._since_last_step()) and not self._were_put_back()):
            self._protector.training.pulls.drop(changed)
        return were_replaced

    def notice_new_parameters(self, parameters: Mapping[str, Tensor]) -> None:
        """A name may have passed to another parameter since `watch`, or to none."""
        for name, (value, _) in self._versions.items():
            if parameters.get(name) is not value:
                self._protector.training.pulls.solution.pop(name, None)

    def _restart_if_back_at_the_start(self) -> bool:
        """As after a search for the rate. Or a budget and SI's path would go on from the undone steps."""
        protector, training = self._protector, self._protector.training
        if starts := training.paths.start:
            now = protector.parameters()
            is_back = all(name in now and start.equal(now[name].to(start)) for name, start in starts.items())
        elif protector.memory.has_quadratic and (training.strength or training.pulls.force):
            is_back = not any(energy_by_layer(protector.memory, protector.parameters()).values())
        else:
            return False
        if is_back:
            protector.training = TrainingState()
        return is_back

    def _since_last_step(self) -> list[str]:
        if (changed := self._counted()) or (differs := self._differs()) is None:
            return changed
        return list(self._versions) if differs.cpu().numpy() else []

    def _count_step(self) -> list[str]:
        """As `_since_last_step`, before each step. A change at every step, as in SAM, is part of it."""
        self._steps += 1
        if self._sentinel is None or is_host(self._sentinel[0].device):
            changed = self._since_last_step()
        elif not (changed := self._counted()):
            self._streak = 0
            return self._count_on_the_device()
        self._streak = self._streak + 1 if changed else 0
        return changed if self._streak <= _STEPS_IN_A_ROW else []

    def _were_put_back(self) -> bool:
        """Whether the weights were written to but are as before, as after evaluating an average in them."""
        written = (self._versions[name][0] for name in self._counted())
        if self._sentinel is None or not any(value is self._sentinel[0] for value in written):
            return False
        return not self._differs()

    def _counted(self) -> list[str]:
        return [name for name, (value, version) in self._versions.items() if _version(value) != version]

    def _differs(self) -> Tensor | None:
        if self._sentinel is None:
            return None
        now = few_elements(self._sentinel[0])
        return (now != self._sentinel[1].to(now)).any()

    def _count_on_the_device(self) -> list[str]:
        if (differs := self._differs()) is not None:
            self._unread_streak = streak = (self._unread_streak + 1) * differs
            differs = differs & (streak <= _STEPS_IN_A_ROW)
            self.unread = differs if self.unread is None else self.unread | differs
        if self._steps % STEPS_BETWEEN_READS:
            return []
        flag, self.unread = self.unread, None
        return list(self._versions) if flag is not None and flag.item() else []


def _version(tensor: Tensor) -> int:
    """Torch's count of the changes in place. Without it, outside changes count as the optimizer's."""
    return getattr(tensor, "_version", 0)
