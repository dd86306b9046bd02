"""What one training under a Trainer says of its protection: in its logs, its model cards and its summary."""

from pathlib import Path
from typing import Any

from transformers import Trainer

from layerkeep.assessing.probe_answers import changed_answers
from layerkeep.integrations import lifecycle
from layerkeep.integrations.model_card import ModelCard
from layerkeep.integrations.running_trainer import RunningTrainer, follow
from layerkeep.integrations.summary import Account, harmless, print_answers, print_summary
from layerkeep.kinds import kind_of
from layerkeep.kinds.body import Body
from layerkeep.protection.survey import Survey, examining, survey
from layerkeep.system.wrappers import unwrap

_FEWEST_PROBES_A_LOG = 8
_PEFTS_CARD = "create_or_update_model_card"


class Reporting:
    """Every rank makes every call."""

    def __init__(self, running: RunningTrainer, account: Account, tokenizer: Any) -> None:
        self._trainer: Trainer = running.trainer
        self._account, self._keeper, self._tokenizer = account, account.keeper, tokenizer
        self._model = unwrap(self._trainer.model)  # type: ignore[arg-type]
        self._logged_step = self._trainer.state.global_step
        self._logged_drift: float | None = None
        self._last_survey: Survey | None = None
        self._card, self._has_own_card = ModelCard(self._model), False
        # These stay when the training ends, since a script saves after that.
        if self._trainer.is_world_process_zero():
            running.after_saving(self._card.amend)
            running.after_model_card(self._amend_own_card)
            if hasattr(type(self._model), _PEFTS_CARD):
                follow(self._model, _PEFTS_CARD, self._card.amend)

    def log(self, logs: dict[str, float]) -> None:
        state, keeper = self._trainer.state, self._keeper
        if not (logs.keys() & {"loss", "train_loss"} and keeper.can_forecast):
            return
        if "train_loss" in logs or state.global_step >= state.max_steps:
            lifecycle.settle(keeper)
            if self._last_survey is None or self._logged_step != state.global_step:
                self._last_survey = survey(keeper)
            drift = self._last_survey.drift
        else:  # frequent logs take fewer probes, so that they stay cheap beside the steps
            samples = max(_FEWEST_PROBES_A_LOG, state.global_step - self._logged_step)
            drift = keeper.forecast(samples=samples).total
        self._logged_step = state.global_step
        logs["drift"] = state.log_history[-1]["drift"] = self._logged_drift = drift

    def before_checkpoint(self) -> None:
        """Its card has the drift of the last log."""
        step, sentences = self._trainer.state.global_step, self._account.sentences(self._logged_drift)
        if self._logged_drift is not None and self._logged_step != step:
            sentences.append(f"That figure is as of step {self._logged_step}.")
        self._describe(step, sentences)

    def finish(self, best_step: int | None, with_summary: bool) -> None:
        """`best_step` is that of the weights, if the trainer has gone back to them."""
        keeper, found = self._keeper, None if best_step else self._last_survey
        is_shown = with_summary and self._trainer.is_world_process_zero()
        self._last_survey = None
        with harmless("The summary is cut short"):
            found = found or (survey(keeper) if keeper.can_forecast else None)
            sentences = self._account.sentences(found.drift if found else None)
            self._describe(best_step or self._trainer.state.global_step, sentences)
            if is_shown:
                with harmless("The summary cannot be printed"):  # the other ranks may be waiting below
                    print_summary(sentences)
            if found and found.probes and (is_shown or (with_summary and keeper.is_sharded)):
                kind = kind_of(self._model, found.probes[0].objective.likelihood)
                if isinstance(kind, Body):
                    return  # it gave no answers before
                with examining(keeper), self._trainer.accelerator.autocast():
                    answers = changed_answers(found.probes, kind, self._tokenizer)
                if is_shown:
                    print_answers(answers, self._account.has_frame)

    def _describe(self, step: int, sentences: list[str]) -> None:
        with harmless("The model card does not record the protection"):
            self._card.describe(step, sentences)
        if self._has_own_card:  # TRL writes it before each checkpoint
            self._card.amend(self._trainer.args.output_dir or "")

    def _amend_own_card(self, folder: Path) -> None:
        self._has_own_card = True
        self._card.amend(folder)
