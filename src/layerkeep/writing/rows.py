"""A user's rows as tokens: texts, conversations, a data set in a shape of TRL's, batches, or a file.

`text_rows` is imported late, since it brings the readers of tables, which a Keeper does without.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.utils.data import IterableDataset

from layerkeep.calling import noise
from layerkeep.calling.prediction import IGNORED_LABEL
from layerkeep.calling.sampling import own_random_state
from layerkeep.system.errors import LayerkeepError
from layerkeep.writing.chat_template import Exchange
from layerkeep.writing.vocabulary import Vocabulary

Rows: TypeAlias = Iterable[Any] | str | os.PathLike[str]

MOST_ROWS = 512
_DATE = re.compile(r"\bdate\b.{0,30}\d{4}\S*", re.IGNORECASE)


class Row(NamedTuple):
    tokens: list[int]
    labels: list[int]
    """A prompt without an answer has none that are scored."""
    exchanges: list[Exchange]


def read_rows(name: str, given: Rows | None, vocabulary: Vocabulary, as_turns: bool = False) -> list[Row]:
    """From at most `MOST_ROWS` of those given, and the same ones at every call.

    With `as_turns`, a chat model's prompts and answers go into its template. Trainers leave them out of it.
    """
    if given is None:
        return []
    with own_random_state(seed=0):  # a loader may shuffle
        rows = [
            Row(tokens, labels, vocabulary.exchanges(tokens, _leading_unscored(labels)))
            for place, entry in entries(name, given)
            for tokens, labels in _tokenized(entry, f"{name}=, row {place + 1}", vocabulary, as_turns)
            if vocabulary.checked(tokens)
        ]
    if not rows:
        raise LayerkeepError(f"{name}= holds no text. Give at least one row, or leave it out.")
    return rows


def key_of(rows: Iterable[Row], prompts: Any = None) -> str:
    """What only someone who has these rows can know. It leaves out the date that a template may hold."""
    words = {
        (_DATE.sub("", each.template.context if each.template else ""), each.prompt, each.answer)
        for row in rows
        for each in row.exchanges
    }
    return hashlib.sha256(json.dumps([sorted(words), prompts], default=dict).encode()).hexdigest()


def entries(name: str, given: Any) -> Iterable[tuple[int, Any]]:
    """The rows or batches that are read, each after its place."""
    if isinstance(given, str | os.PathLike):
        from layerkeep.writing.text_rows import rows_in

        given = rows_in(given)
    elif isinstance(given, Mapping) and "input_ids" in given:
        given = [given]
    elif isinstance(given, list) and given and isinstance(given[0], Mapping) and "role" in given[0]:
        given = [given]  # one conversation
    if isinstance(given, Mapping) or hasattr(given, "iloc"):
        raise LayerkeepError(f"{name}= is a {type(given).__name__}. Give one split, or a list of its rows.")
    if isinstance(given, Sized) and hasattr(given, "__getitem__") and not isinstance(given, IterableDataset):
        places = np.sort(np.argsort(noise.uniform(0, np.arange(len(given))))[:MOST_ROWS])
        return [(place, given[place]) for place in places.tolist()]
    if not isinstance(given, Iterable):
        raise LayerkeepError(
            f"{name}= is a {type(given).__name__}. Give a list of rows, a Dataset or a path."
        )
    rows = (row for entry in given for row in _unbatched(entry))
    return enumerate(islice(rows, MOST_ROWS))


def _unbatched(entry: Any) -> list[Any]:
    entry = {"input_ids": entry} if isinstance(entry, torch.Tensor) else entry
    if not (isinstance(entry, Mapping) and "input_ids" in entry):
        return [entry]
    return [{"input_ids": tokens, "labels": labels} for tokens, labels in _unpadded(entry)]


def _tokenized(
    entry: Any, place: str, vocabulary: Vocabulary, as_turns: bool
) -> Iterator[tuple[list[int], list[int]]]:
    if isinstance(entry, torch.Tensor):
        entry = {"input_ids": entry}
    if isinstance(entry, Row):
        yield entry.tokens, entry.labels
    elif isinstance(entry, Mapping) and "input_ids" in entry:
        yield from _unpadded(entry)
    elif isinstance(entry, Mapping) and "prompt_ids" in entry:
        # Of a preference, only what is preferred is an answer.
        answer = entry.get("chosen_ids", entry.get("completion_ids", [])) if entry.get("label", True) else []
        prompt, answer = (torch.as_tensor(part).tolist() for part in (entry["prompt_ids"], answer))
        yield prompt + answer, [IGNORED_LABEL] * len(prompt) + answer
    else:
        from layerkeep.writing.text_rows import tokenized_text

        yield from tokenized_text(entry, place, vocabulary, as_turns)


def _unpadded(entry: Mapping[str, Any]) -> Iterator[tuple[list[int], list[int]]]:
    """Of one row, or of a batch of them."""
    tokens = entry["input_ids"]
    columns: list[Any] = [tokens, entry.get("labels", tokens), entry.get("attention_mask")]
    if not len(tokens) or not torch.as_tensor(tokens[0]).ndim:
        columns = [None if column is None else [column] for column in columns]
    for place in range(len(columns[0])):
        row, labels, mask = (None if each is None else torch.as_tensor(each[place]) for each in columns)
        assert row is not None
        labels = labels if labels is not None and labels.shape == row.shape else row
        is_real = mask.bool() if mask is not None and mask.shape == row.shape else slice(None)
        yield row[is_real].tolist(), labels[is_real].tolist()


def _leading_unscored(labels: Sequence[int]) -> int:
    return next((place for place, label in enumerate(labels) if label != IGNORED_LABEL), len(labels))
