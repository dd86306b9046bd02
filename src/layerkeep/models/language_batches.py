"""Rows of text as a language model's batches, tokenized and scored as TRL's SFTTrainer does by default."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from layerkeep.calling.measuring import measuring
from layerkeep.calling.prediction import IGNORED_LABEL
from layerkeep.data.readers.language_rows import LanguageRow
from layerkeep.kinds import objective_of
from layerkeep.models.loading import explained_error
from layerkeep.system.errors import LayerkeepError

_ROWS_A_BATCH = 4
_ROWS_FOR_THE_FORM = 8


def language_batches(
    rows: Sequence[LanguageRow], tokenizer: Any, longest: int | None, on_cut: Callable[[], object] = bool
) -> DataLoader[int]:
    """Only the rows that are drawn get tokenized. `on_cut` is called if one is cut to `longest`."""

    def batch(indices: list[int]) -> dict[str, Tensor]:
        encoded = [_labelled(rows[index], tokenizer) for index in indices]
        if longest and any(len(tokens) > longest for tokens, _ in encoded):
            on_cut()
        tokens, labels = ([torch.tensor(row[part][:longest]).long() for row in encoded] for part in (0, 1))
        return {
            "input_ids": pad_sequence(tokens, batch_first=True),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in tokens], batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED_LABEL),
        }

    indices: Any = range(len(rows))
    return DataLoader(indices, _ROWS_A_BATCH, collate_fn=batch)


def in_trained_form(
    rows: Sequence[LanguageRow], model: nn.Module, tokenizer: Any, longest: int | None
) -> Sequence[LanguageRow]:
    """Where trainers make different texts of the rows: in the form whose answers `model` predicts best."""

    def in_form(row: LanguageRow, name: str) -> LanguageRow:
        prompt, completion = row.other_forms.get(name, row[:2])
        return row._replace(prompt=prompt, completion=completion)

    few = [row for row in rows if row.other_forms][:_ROWS_FOR_THE_FORM]
    if not few:
        return rows
    usual = "the roles user and assistant" if isinstance(few[0].completion, list) else "no template"
    objective, losses = objective_of(model), {}
    for name in (usual, *few[0].other_forms):
        # A chat template may be missing, or refuse a form, which then is not the one.
        with contextlib.suppress(LayerkeepError), measuring(model), torch.no_grad():
            total, units = 0.0, 0
            for row in few:
                (batch,) = language_batches([in_form(row, name)], tokenizer, longest)
                prediction = objective.predict(batch)
                total, units = total + prediction.losses().sum().item(), units + prediction.units
            losses[name] = total / units if units else torch.inf
    best = min(losses, key=losses.__getitem__, default=usual)
    logging.getLogger(__name__).info("Reading the rows with %s, which fits the model best.", best)
    return [in_form(row, best) for row in rows]


def _labelled(row: LanguageRow, tokenizer: Any) -> tuple[list[int], list[int]]:
    prompt, tokens = _tokens(row, tokenizer)
    # A token that spans the prompt's end counts as the completion's.
    unscored = len(prompt)
    while prompt[:unscored] != tokens[:unscored]:
        unscored -= 1
    return tokens, [IGNORED_LABEL] * unscored + tokens[unscored:]


def _tokens(row: LanguageRow, tokenizer: Any) -> tuple[list[int], list[int]]:
    """Those of the prompt, and those of the whole row."""

    def encoded(text: str, is_templated: bool = False) -> list[int]:
        has_start = is_templated or (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
        return list(tokenizer(text, add_special_tokens=not has_start, verbose=False)["input_ids"])

    if isinstance(row.completion, str):
        whole, end = f"{row.prompt}{row.completion}", tokenizer.eos_token or ""
        return encoded(str(row.prompt)), encoded(whole) + [tokenizer.eos_token_id] * (not whole.endswith(end))
    if not tokenizer.chat_template:
        raise LayerkeepError(
            f"{row.place} holds messages, and the tokenizer has no chat template. Save the tokenizer that "
            "was trained with into the tuned model's folder, or give the rows as text."
        )

    def templated(messages: list[Any], is_open: bool) -> list[int]:
        options = {**row.template_options, "add_generation_prompt": is_open, "tokenize": False}
        text, last = tokenizer.apply_chat_template(messages, **options), messages[-1]
        # Many templates pass over a role that they do not know.
        if last["role"] in ("human", "gpt") and "".join(str(last["content"]).split()[-1:]) not in text:
            raise ValueError(f"it leaves out the role {last['role']}")
        return encoded(text, is_templated=True)

    with explained_error(f"The chat template does not take {row.place}", "Mend or remove the row."):
        prompt = templated(list(row.prompt), True) if row.prompt else []
        return prompt, templated([*row.prompt, *row.completion], False)
