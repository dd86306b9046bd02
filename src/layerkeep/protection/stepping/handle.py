"""The user's hold on an attached Keeper."""

from typing import Self

from layerkeep.protection.stepping.step import ProtectedStep


class Handle:
    """What `Keeper.attach` returns. As a context manager, it removes itself at the end."""

    def __init__(self, step: ProtectedStep) -> None:
        self._step = step

    def settle(self) -> None:
        """Protect the last few steps, if their update is still due. With several ranks, call it on all.

        Call it before you evaluate or ship weights from the middle of training.
        """
        if self._step.is_attached:
            self._step.settle()

    def remove(self, *, settle: bool = True) -> None:
        """Take the hooks off.

        Args:
            settle: With False the weights are not touched, and an update that is due stays in the state.
        """
        if settle:
            self._step.finish()
        else:
            self._step.detach(settle=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        if isinstance(error := _exception[1] if _exception else None, BaseException):
            self._step.detach_after(error)
        else:
            self.remove()
