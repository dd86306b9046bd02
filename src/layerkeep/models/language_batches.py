"""Rows of text as a language model's batches."""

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
from layerkeep.data.language_tokens import labelled_tokens
from layerkeep.data.readers.language_rows import LanguageRow
from layerkeep.kinds import objective_of
from layerkeep.system.errors import LayerkeepError

_ROWS_A_BATCH = 4
_ROWS_FOR_THE_FORM = 8


def language_batches(
    rows: Sequence[LanguageRow], tokenizer: Any, longest: int | None, on_cut: Callable[[], object] = bool
) -> DataLoader[int]:
    """Only the rows that are drawn get tokenized. `on_cut` is called if one is cut to `longest`."""

    def batch(indices: list[int]) -> dict[str, Tensor]:
        encoded = [labelled_tokens(rows[index], tokenizer) for index in indices]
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
