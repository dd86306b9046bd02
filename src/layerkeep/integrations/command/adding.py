"""Inside a protected command: giving each Trainer the callback at the moment that its training begins.

By then a script has added and removed its own callbacks, and a subclass has done whatever its `train` does.
"""

import inspect
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, WeakSet

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle
from transformers import Trainer
from transformers.trainer_callback import CallbackHandler

from layerkeep import LayerkeepError
from layerkeep.integrations.command.startup.sitecustomize import Run
from layerkeep.integrations.trainer_stand_ins import TrainerStandIns
from layerkeep.integrations.transformers import KeeperCallback
from layerkeep.kinds.kind import stock_model


class _AddedCallback(KeeperCallback):
    """One for each trainer, so that no model outlives it. Those of one model know each other's tunings."""

    _by_model: ClassVar[WeakKeyDictionary[object, TrainerStandIns]] = WeakKeyDictionary()

    def __init__(self, model: nn.Module, options: dict[str, Any]) -> None:
        super().__init__(**options)
        self._stand_ins = self._by_model.setdefault(stock_model(model), self._stand_ins)


def protect_trainers(run: Run) -> RemovableHandle:
    begin, protected = CallbackHandler.on_train_begin, WeakSet[CallbackHandler]()

    def on_train_begin(handler: CallbackHandler, *arguments: Any, **options: Any) -> Any:
        run.note("began")
        try:
            _add_callback(handler, run.options)
            control = begin(handler, *arguments, **options)
        except LayerkeepError as error:
            run.note("stopped", str(error))
            raise
        except ImportError as error:  # the readers of files are imported when they are used
            raise run.unfit(error) from error
        protected.add(handler)
        run.note("protected")
        return control

    def before_step(optimizer: Optimizer, *_: Any) -> None:
        trainer = _calling_trainer()
        if trainer and getattr(trainer, "callback_handler", None) not in protected:
            _refuse_own_loop(trainer, optimizer, run)

    run.note("trainer")
    CallbackHandler.on_train_begin = on_train_begin  # type: ignore[method-assign, assignment]
    return register_optimizer_step_pre_hook(before_step)


def _add_callback(handler: CallbackHandler, options: dict[str, Any]) -> None:
    present = [each for each in handler.callbacks if isinstance(each, KeeperCallback)]
    if own := [each for each in present if not isinstance(each, _AddedCallback)]:
        if options:
            raise LayerkeepError(
                f"The script has a KeeperCallback of its own, which --{min(options)} cannot change. Give "
                f"that callback {min(options)}=, or take it out of the script."
            )
        handler.callbacks = [each for each in handler.callbacks if each in own or each not in present]
    elif not present:
        handler.callbacks.insert(0, _AddedCallback(handler.model, options))


def _calling_trainer() -> Trainer | None:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), Trainer):
            return frame.f_locals["self"]  # type: ignore[no-any-return]
    return None


def _refuse_own_loop(trainer: Any, optimizer: Optimizer, run: Run) -> None:
    stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if any(id(weight) in stepped for weight in trainer.model.parameters()):
        message = (
            f"{type(trainer).__name__} trains in a loop of its own, which calls no callbacks, so it cannot "
            "be protected from outside. Use keeper.attach(optimizer) in that loop."
        )
        run.note("stopped", message)
        raise LayerkeepError(message)
