"""What a callback needs of Hugging Face's Trainer and is not given. All that relies on its insides is here.

A callback gets neither the trainer nor the folder that a run resumes from. No event comes before an
evaluation. `on_save` comes only after a checkpoint's upload and the deletion of older ones, and never on
SIGTERM. `ExportableState` comes in time, but only on one rank, and a resume may then build the callback anew.
tests/integrations/test_running_trainer.py fails when Transformers changes what is assumed here.
"""

import inspect
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from layerkeep import LayerkeepError


class RunningTrainer:
    """The Trainer whose `train()` has called the present callback."""

    def __init__(self) -> None:
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if "resume_from_checkpoint" in frame.f_locals and isinstance(frame.f_locals.get("self"), Trainer):
                break
        else:
            raise LayerkeepError(
                "KeeperCallback was not called by Trainer.train(). In any other loop, use keeper.attach()."
            )
        self.trainer: Trainer = frame.f_locals["self"]
        folder = frame.f_locals["resume_from_checkpoint"]
        self.resumed_folder = Path(folder) if folder else None
        """It may lie outside `output_dir`."""

    def call_first(self, callback: TrainerCallback) -> None:
        """The callbacks that report to TensorBoard and the like come first, and would miss what it logs."""
        handler = self.trainer.callback_handler
        handler.callbacks = [callback, *(other for other in handler.callbacks if other is not callback)]

    def before_evaluation(self, action: Callable[[], None]) -> None:
        self._precede("evaluate", lambda *_, **__: action())

    def before_checkpoint(self, action: Callable[[Path], None]) -> None:
        """On every rank, with the checkpoint's folder, before anything is written to it."""

        def if_checkpoint(output_dir: str | None = None, *_: Any, **__: Any) -> None:
            if Path(output_dir or "").name == f"{PREFIX_CHECKPOINT_DIR}-{self.trainer.state.global_step}":
                action(Path(output_dir or ""))

        self._precede("save_model", if_checkpoint)

    def after_saving(self, action: Callable[[Path], None]) -> None:
        """With the folder of the weights, before any upload. `release` leaves this and the next in place."""
        arguments = self.trainer.args

        def with_folder(output_dir: str | None = None, *_: Any, **__: Any) -> None:
            action(Path(output_dir or arguments.output_dir or ""))

        follow(self.trainer, "_save", with_folder)

    def after_model_card(self, action: Callable[[Path], None]) -> None:
        arguments = self.trainer.args
        follow(self.trainer, "create_model_card", lambda *_, **__: action(Path(arguments.output_dir or "")))

    def release(self) -> None:
        for name in ("evaluate", "save_model"):
            self._restore(name)

    def _precede(self, name: str, action: Callable[..., None]) -> None:
        self._restore(name)  # a run that failed has left its own
        vars(self.trainer)[name] = _Preceded(getattr(self.trainer, name), action, name in vars(self.trainer))

    def _restore(self, name: str) -> None:
        own = vars(self.trainer)
        if isinstance(preceded := own.get(name), _Preceded):
            del own[name]
            if preceded.was_own:
                own[name] = preceded.method


def training_loader(trainer: Trainer) -> Any:
    """Its data set and its collator are the trainer's, less the columns that the model does not take."""
    return trainer.callback_handler.train_dataloader


def follow(owner: object, name: str, action: Callable[..., None]) -> None:
    """Call `action` after that method of `owner`, with the same arguments, in place of any earlier action."""
    method = getattr(owner, name)
    vars(owner)[name] = _Followed(method.method if isinstance(method, _Followed) else method, action)


class _Followed:
    def __init__(self, method: Callable[..., Any], action: Callable[..., None]) -> None:
        self.method = self.__wrapped__ = method  # some tools read its signature
        self._action = action

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        result = self.method(*arguments, **options)
        self._action(*arguments, **options)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the owner has the plain method, and does not need layerkeep."""
        return itemgetter(0), ([self.method],)


class _Preceded:
    def __init__(self, method: Callable[..., Any], action: Callable[..., None], was_own: bool) -> None:
        self.method, self._action, self.was_own = method, action, was_own

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self._action(*arguments, **options)
        return self.method(*arguments, **options)
