"""Keeping normalisation layers on their stored statistics, which no penalty can protect."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from layerkeep.adapters.names import plain_name
from layerkeep.system.errors import warn
from layerkeep.system.wrappers import named_modules

_MODES = "_layerkeep_modes"
_STATISTICS = ("running_mean", "running_var")


def with_running_statistics(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in named_modules(model, sharded=True).items()
        if getattr(module, "track_running_stats", False) and getattr(module, "running_mean", None) is not None
    }


@contextmanager
def recording_use(model: nn.Module) -> Iterator[set[str]]:
    """The names of the layers with running statistics that run inside the block."""
    used: set[str] = set()
    with ExitStack() as stack:
        for name, module in with_running_statistics(model).items():
            stack.enter_context(module.register_forward_pre_hook(lambda *_, name=name: used.add(name)))
        yield used


class StatisticsLock:
    """Runs the named layers in eval mode, whatever their `training` flag says between calls."""

    def __init__(self) -> None:
        self._locks: dict[nn.Module, tuple[_LayerLock, list[RemovableHandle]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"locks": self._locks, "statistics": [lock.statistics for lock, _ in self._locks.values()]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A Keeper that is copied with its model, as for a spawned process, holds that copy."""
        self._locks = state["locks"]
        for (lock, _), statistics in zip(self._locks.values(), state["statistics"], strict=True):
            lock.statistics = statistics

    def hold(self, model: nn.Module, names: Sequence[str]) -> None:
        """Lock these layers and no others."""
        modules, plain = with_running_statistics(model) if names else {}, set(map(plain_name, names))
        wanted = {module for name, module in modules.items() if plain_name(name) in plain}
        if wanted != self._locks.keys() and "torch._dynamo" in sys.modules:
            # Compiled code does not notice a change of hooks.
            torch.compiler.reset()
        for module in self._locks.keys() - wanted:
            for hook in self._locks.pop(module)[1]:
                hook.remove()
            vars(module).pop(_MODES, None)
        for module in wanted - self._locks.keys():
            lock = _LayerLock()
            hooks = [
                module.register_forward_pre_hook(lock.enter),
                module.register_forward_hook(lock.leave, always_call=True),
            ]
            self._locks[module] = lock, hooks
        for module, (lock, _) in self._locks.items():
            lock.statistics = [getattr(module, name).detach().clone() for name in _STATISTICS]


class _LayerLock:
    """In a copy of the model, such as a moving average, it does nothing: no Keeper could release it there."""

    def __init__(self) -> None:
        self.statistics: list[Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _LayerLock, ()

    def enter(self, module: Any, _inputs: Any) -> None:
        if self.statistics is None:
            return
        # `update_bn` and Lightning's SWA reset the statistics and drop the momentum, to gather them anew.
        if getattr(module, "momentum", 0) is None and module.training:
            _undo_reset(module, self.statistics)
        setattr(module, _MODES, (*getattr(module, _MODES, ()), module.training))
        module.training = False

    def leave(self, module: nn.Module, _inputs: Any, _output: Any) -> None:
        if self.statistics is not None and (modes := getattr(module, _MODES, ())):
            module.training = modes[-1]
            setattr(module, _MODES, modes[:-1])


def _undo_reset(module: nn.Module, statistics: Sequence[Tensor]) -> None:
    present = [getattr(module, name) for name in _STATISTICS]
    if _are_fresh(*present) and not _are_fresh(*statistics):
        for buffer, held in zip(present, statistics, strict=True):
            buffer.copy_(held)
        warn(
            "The BatchNorm statistics of a protected model were reset, as update_bn and SWA do. The "
            "consolidated ones are back in place, since the weights were trained with them. To gather new "
            "ones, call keeper.close() first, or use batchnorm='update'."
        )


def _are_fresh(mean: Tensor, variance: Tensor) -> bool:
    return not mean.any() and bool((variance == 1).all())
