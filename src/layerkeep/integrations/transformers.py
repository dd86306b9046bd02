"""Protection under Hugging Face's Trainer."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from layerkeep import Keeper, LayerkeepError, self_generated
from layerkeep.calling.batches import Batch
from layerkeep.integrations import lifecycle
from layerkeep.integrations.running_trainer import RunningTrainer
from layerkeep.protection.state_file import read_state
from layerkeep.system.distributed import Ranks

__all__ = ["KeeperCallback"]

_STATE_FILE = "keeper.safetensors"
_FEWEST_PROBES_A_LOG = 8


class KeeperCallback(TrainerCallback):
    """Protects the model for the length of `trainer.train()`, and logs its drift beside the loss.

    ```python
    trainer = SFTTrainer(model, train_dataset=new_data, peft_config=lora, callbacks=[KeeperCallback()])
    ```

    Without a Keeper, the callback makes one when training begins, and so after the trainer has added its
    adapter. Each checkpoint folder gains `keeper.safetensors`, which a resume and
    `load_best_model_at_end` read.

    Args:
        keeper: A Keeper that you have consolidated yourself. The other arguments are for doing without.
        data: The old data to consolidate. By default, text that the model samples itself.
        tokenizer: For that sampling, if the trainer has no `processing_class`.
        **settings: Arguments for the new `Keeper`, such as `budget=0.1`.
    """

    def __init__(
        self,
        keeper: Keeper | None = None,
        *,
        data: Iterable[Batch] | None = None,
        tokenizer: Any = None,
        **settings: Any,
    ) -> None:
        if keeper is not None and (data is not None or tokenizer is not None or settings):
            raise LayerkeepError(
                "KeeperCallback takes a Keeper, or the arguments to make one, but not both. Leave out one."
            )
        self._keeper = None if keeper is None else lifecycle.checked_keeper(keeper)
        self._data, self._tokenizer, self._settings = data, tokenizer, settings
        self._last_logged = self._last_saved = 0
        with torch.device("meta"):  # a wrong setting is named now, and not after the data is prepared
            Keeper(nn.Linear(1, 1), **settings)

    @property
    def keeper(self) -> Keeper:
        """The Keeper that was given, or the one that was made when training began."""
        if self._keeper is None:
            raise LayerkeepError("The callback makes its Keeper when training begins. Call trainer.train().")
        return self._keeper

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        model, running = kwargs["model"], RunningTrainer()
        if running.resumed_folder and state.global_step > 0:
            self._keeper = self._keeper or Keeper(model, **self._settings)
            self._resume(running.resumed_folder)
        elif self._keeper is None:
            keeper = Keeper(model, **self._settings)
            keeper.consolidate(self._old_data(model, kwargs["processing_class"], args), seed=args.seed)
            self._keeper = keeper
        lifecycle.start(self.keeper, kwargs["optimizer"])
        running.call_first(self)
        running.before_evaluation(partial(lifecycle.settle, self.keeper))
        running.before_checkpoint(partial(self._save, args, state))
        self._last_logged = self._last_saved = state.global_step

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs = kwargs["logs"]
        if not (self._keeper and logs.keys() & {"loss", "train_loss"} and self._keeper.can_forecast):
            return
        # Frequent logs take fewer probes, so that they stay cheap beside the steps.
        samples = max(_FEWEST_PROBES_A_LOG, state.global_step - self._last_logged)
        self._last_logged = state.global_step
        is_last = "train_loss" in logs or state.global_step >= state.max_steps
        if is_last:
            lifecycle.settle(self._keeper)
        drift = self._keeper.forecast(samples=None if is_last else samples).total
        logs["drift"] = state.log_history[-1]["drift"] = drift

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        with Ranks.current().watching():  # the other ranks wait, since they may read the file next
            if self._last_saved != state.global_step:  # by a subclass that saves in its own way
                self._save(args, state, Path(args.output_dir or "") / f"checkpoint-{state.global_step}")

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        try:
            RunningTrainer().release()
            if args.load_best_model_at_end and state.best_model_checkpoint:
                # What SI or a budget gathered on the way has to end where the best weights do.
                self.keeper.load_state_dict(read_state(Path(state.best_model_checkpoint) / _STATE_FILE))
        finally:
            lifecycle.finish(self.keeper)

    def _save(self, args: TrainingArguments, state: TrainerState, folder: Path) -> None:
        lifecycle.settle(self.keeper)
        if args.should_save or self.keeper.is_sharded:
            folder.mkdir(parents=True, exist_ok=True)
            self.keeper.save(folder / _STATE_FILE)
        self._last_saved = state.global_step

    def _resume(self, folder: Path) -> None:
        with Ranks.current().watching():
            if not (path := folder / _STATE_FILE).is_file():
                raise LayerkeepError(
                    f"The run cannot resume: the Keeper's state {path} is missing. Resume from a "
                    "checkpoint written with KeeperCallback, or load these weights and start a new run."
                )
            lifecycle.resume(self.keeper, read_state(path))

    def _old_data(self, model: nn.Module, processing_class: Any, args: TrainingArguments) -> Iterable[Batch]:
        if self._data is not None:
            return self._data
        tokenizer = processing_class if self._tokenizer is None else self._tokenizer
        if tokenizer is None:
            raise LayerkeepError(
                "KeeperCallback has no old data, and no tokenizer with which the model could write some. "
                "Give it tokenizer= or data=, or give the trainer its processing_class."
            )
        return self_generated(model, tokenizer, seed=args.seed, progress=not args.disable_tqdm)
