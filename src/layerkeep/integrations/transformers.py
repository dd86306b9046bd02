"""Protection under Hugging Face's Trainer."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from layerkeep import Keeper, LayerkeepError
from layerkeep.calling.batches import Batch
from layerkeep.calling.likelihoods import check_likelihood
from layerkeep.calling.objective import Forward
from layerkeep.integrations import lifecycle
from layerkeep.integrations.reporting import Reporting
from layerkeep.integrations.running_trainer import RunningTrainer
from layerkeep.integrations.summary import Account
from layerkeep.integrations.trainer_stand_ins import TrainerStandIns
from layerkeep.integrations.trainer_text import OPTIONS, TrainerText
from layerkeep.protection.state_file import read_state
from layerkeep.protection.survey import means_of
from layerkeep.system.distributed import Ranks
from layerkeep.system.errors import LockedError, warn
from layerkeep.system.progress import showing_progress
from layerkeep.writing.generation import SelfGenerated

__all__ = ["KeeperCallback"]

_STATE_FILE = "keeper.safetensors"


class KeeperCallback(TrainerCallback):
    """Protects the model for the length of `trainer.train()`, and logs its drift beside the loss.

    ```python
    trainer = SFTTrainer(model, train_dataset=new_data, peft_config=lora, callbacks=[KeeperCallback()])
    ```

    Without a Keeper, the callback makes one when training begins, and so after the trainer has added its
    adapter. The model's outputs are held on inputs near the trainer's own data, which a language model writes
    itself. Used for another tuning, the callback protects the earlier ones too. Each checkpoint folder gains
    `keeper.safetensors`, which a resume and `load_best_model_at_end` read. The model card records the
    protection and the drift.

    Args:
        keeper: A Keeper that you have consolidated yourself. The other arguments are for doing without.
        data: The old data to consolidate, in place of those stand-ins.
        tokenizer: For stand-ins that are text, if the trainer has no `processing_class`.
        probes: As in `Keeper.consolidate`.
        forward: As in `Keeper.consolidate`.
        likelihood: As in `Keeper.consolidate`.
        summary: Whether to end by printing the drift and the answers that changed most.
        **settings: Arguments for the new `Keeper`, such as `budget=0.1`, and for `self_generated`: `keep`,
            `everywhere`, `prompts`, `texts`, `samples`, `length`, `chat` and `batch_size`. Of these, models
            that are no causal language models take `keep` and `samples`.
    """

    def __init__(
        self,
        keeper: Keeper | None = None,
        *,
        data: Iterable[Batch] | None = None,
        tokenizer: Any = None,
        probes: int | Iterable[Batch] | None = None,
        forward: Forward | None = None,
        likelihood: str | None = None,
        summary: bool = True,
        **settings: Any,
    ) -> None:
        given = data, tokenizer, probes, forward, likelihood
        if keeper is not None and (settings or any(each is not None for each in given)):
            raise LayerkeepError(
                "KeeperCallback takes a Keeper, or the arguments to make one, but not both. Leave out one."
            )
        options = {name: settings.pop(name) for name in OPTIONS if name in settings}
        if data is not None and options:
            raise LayerkeepError(
                f"{min(options)}= shapes the text that the model writes, which data= replaces. Leave out "
                "data=, or give the option to lk.self_generated."
            )
        self._keeper = None if keeper is None else lifecycle.checked_keeper(keeper)
        self._makes_keeper, self._settings = keeper is None, settings
        if likelihood is not None:
            check_likelihood(likelihood)
        self._data, self._probes = data, probes
        self._reading: dict[str, Any] = {"forward": forward, "likelihood": likelihood}
        self._stand_ins = TrainerStandIns(TrainerText(tokenizer, options), likelihood)
        self._last_taught: tuple[object, Iterable[Batch]] | None = None
        self._with_summary, self._last_saved = summary, 0
        self._reporting: Reporting | None = None
        # Only this option lets a style without a frame through, and a resume does not look for one again.
        self._counts_style, self._has_frame = options.get("everywhere") is True, False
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
        running = RunningTrainer()
        if running.trainer.is_deepspeed_enabled:
            raise LayerkeepError(
                "DeepSpeed steps its own copy of the weights, which layerkeep cannot protect. Use FSDP2 or "
                "plain data parallelism, or train without protection and then run layerkeep repair."
            )
        if args.optim.endswith(("lomo", "layerwise")):
            raise LayerkeepError(
                "LOMO and the layerwise optimizers step inside the backward pass, which layerkeep cannot "
                "protect. Choose another optim, or train without protection and then run layerkeep repair."
            )
        if self._keeper is not None and self._makes_keeper:
            lifecycle.finish(self._keeper, settle=not running.resumed_folder)  # if the last run failed
        if running.resumed_folder and state.global_step > 0:
            self._resume(running.trainer, kwargs["model"], running.resumed_folder)
        elif self._makes_keeper:
            self._prepare(running.trainer, kwargs["model"])
        if self._data is not None:
            self._last_taught = running.trainer.train_dataset, kwargs["train_dataloader"]
        lifecycle.start(self.keeper, kwargs["optimizer"])
        running.call_first(self)
        running.before_evaluation(partial(lifecycle.settle, self.keeper))
        running.before_checkpoint(partial(self._save, args, state))
        self._last_saved = state.global_step
        text, has_stand_ins = self._stand_ins.text, self._makes_keeper and self._data is None
        kept = len(text.options.get("keep") or ())
        if has_stand_ins and (kept or means_of(self.keeper).trained_probes > text.samples(running.trainer)):
            lifecycle.meet_every_probe(self.keeper, state.max_steps)  # rows to keep would else go unmet
        account = Account(self.keeper, has_stand_ins, kept, self._counts_style, self._has_frame)
        self._reporting = Reporting(running, account, text.tokenizer_of(running.trainer))

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._reporting:
            self._reporting.log(kwargs["logs"])

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        with Ranks.current().watching():  # the other ranks wait, since they may read the file next
            if self._last_saved != state.global_step:  # by a subclass that saves in its own way
                self._save(args, state, Path(args.output_dir or "") / f"checkpoint-{state.global_step}")

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        reporting, self._reporting = self._reporting, None
        best = state.best_model_checkpoint if args.load_best_model_at_end else None
        try:
            RunningTrainer().release()
            if best:
                # What SI or a budget gathered on the way has to end where the best weights do.
                self.keeper.load_state_dict(read_state(Path(best) / _STATE_FILE))
        finally:
            lifecycle.finish(self.keeper)
        if reporting:
            reporting.finish(
                (state.best_global_step or state.global_step) if best else None, self._with_summary
            )

    def _save(self, args: TrainingArguments, state: TrainerState, folder: Path) -> None:
        lifecycle.settle(self.keeper)
        if args.should_save or self.keeper.is_sharded:
            folder.mkdir(parents=True, exist_ok=True)
            self.keeper.save(folder / _STATE_FILE, shared=True)  # checkpoints get uploaded
        self._last_saved = state.global_step
        if self._reporting:
            self._reporting.before_checkpoint()

    def _prepare(self, trainer: Trainer, model: nn.Module) -> None:
        if self._keeper is not None and self._last_taught is not None:
            rows, batches = self._last_taught
            if rows is not trainer.train_dataset:
                self._keeper.consolidate(batches, seed=trainer.args.seed, **self._reading)
            return
        if self._keeper is not None and len(self._keeper.tasks) > 1:
            return  # the user has consolidated the last tuning
        keeper = Keeper(model, **self._settings)
        with showing_progress(trainer.is_world_process_zero() and not trainer.args.disable_tqdm):
            data, reading = self._data, self._reading
            if data is None:
                data, likelihood = self._stand_ins.made(trainer)
                reading = reading if reading["forward"] else {"likelihood": likelihood}
            keeper.consolidate(data, seed=trainer.args.seed, probes=self._probes, **reading)
        if isinstance(data, SelfGenerated):
            self._counts_style = bool(data.style and data.style.is_unspoken)
            self._has_frame = bool(data.style) and not self._counts_style
        if self._keeper is not None:
            if not (keeper.structure or self._keeper.structure):
                keeper.strength = self._keeper.strength
            self._keeper.close()
        self._keeper = keeper

    def _resume(self, trainer: Trainer, model: nn.Module, folder: Path) -> None:
        with Ranks.current().watching():
            if not (path := folder / _STATE_FILE).is_file():
                raise LayerkeepError(
                    f"The run cannot resume: the Keeper's state {path} is missing. Resume from a "
                    "checkpoint written with KeeperCallback, or load these weights and start a new run."
                )
            keeper, key = self._keeper or Keeper(model, **self._settings), getattr(self._data, "key", None)
            if self._data is None:
                with suppress(LayerkeepError):  # the state may be of data that was given
                    key = self._stand_ins.key(trainer)
            try:
                lifecycle.resume(
                    keeper, read_state(path), Ranks.current().gather(key)[0], self._reading["forward"]
                )
                if self._data is None and key:
                    self._stand_ins.remember(trainer)
                if self._keeper is None and self._settings.get("budget") not in (None, keeper.budget):
                    warn(f"The run goes on with the checkpoint's budget, which is {keeper.budget}.")
                self._keeper = keeper
                return
            except LockedError:
                if self._data is not None or not self._makes_keeper:
                    raise
        warn(
            "The data differs from that of the checkpoint, so the run does not resume exactly. The stand-ins "
            "are made again, and the drift counts from the checkpoint's weights."
        )
        self._prepare(trainer, model)
