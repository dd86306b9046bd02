"""Protection under Lightning's Trainer."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import Tensor
from torch.optim import Optimizer

from layerkeep import Keeper, LayerkeepError
from layerkeep.integrations import lifecycle

__all__ = ["KeeperCallback"]


class KeeperCallback(Callback):
    """Attaches `keeper` for the length of `trainer.fit()`, and keeps its state in every checkpoint.

    trainer = Trainer(callbacks=[KeeperCallback(keeper)])
    """

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = lifecycle.checked_keeper(keeper)
        self._is_resuming = False
        self._optimizer: Optimizer | None = None

    @property
    def state_key(self) -> str:
        return "layerkeep"

    def state_dict(self) -> dict[str, Tensor]:
        # The checkpoint holds the weights themselves by now, not copies, so this reaches them too.
        lifecycle.settle(self._keeper)
        # Whole, since a resumed run has no Keeper state for a sharded checkpoint to be read into.
        return self._keeper.state_dict(whole=True)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Testing an old checkpoint must not take back the tasks consolidated since.
        if trainer.state.fn != "fit":
            return
        state = checkpoint["callbacks"].get(self.state_key)
        if state is None:
            raise LayerkeepError(
                "The run cannot resume: the checkpoint lacks the Keeper's state. Resume from a checkpoint "
                "written with KeeperCallback, or load these weights and fit without ckpt_path."
            )
        self._optimizer = None
        lifecycle.resume(self._keeper, state)
        self._is_resuming = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(trainer.optimizers) != 1:
            raise LayerkeepError(
                f"KeeperCallback protects one optimizer, and this module has {len(trainer.optimizers)}. "
                "Add keeper.penalty() to the loss in training_step instead."
            )
        self._is_resuming = False
        lifecycle.start(self._keeper, trainer.optimizers[0])
        self._optimizer = trainer.optimizers[0]

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # In the middle of a fit, a tuner restores a checkpoint, and a callback may set up another optimizer.
        if trainer.optimizers != [self._optimizer]:
            self.on_train_start(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        lifecycle.settle(self._keeper)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._optimizer = None
        lifecycle.finish(self._keeper)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run resumed from its last step never starts training, yet has to end as an unbroken one.
        if self._is_resuming:
            self.on_train_start(trainer, pl_module)
            self.on_train_end(trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._is_resuming, self._optimizer = False, None
        if any(isinstance(callback, OnExceptionCheckpoint) for callback in trainer.checkpoint_callbacks):
            if not self._keeper.is_sharded:  # the other ranks may not have failed
                lifecycle.settle(self._keeper)
            lifecycle.finish(self._keeper, settle=False)  # which keeps what a resumed run needs
        else:
            lifecycle.finish_after(self._keeper, exception)
