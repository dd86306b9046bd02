"""A user's own prompts as questions, with or without their answers."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from layerkeep.assessing.abilities.questions import Question
from layerkeep.assessing.abilities.shares import Source
from layerkeep.calling import noise
from layerkeep.data.readers.language_rows import LanguageRow, group_name, language_row, read_language_rows
from layerkeep.system.errors import LayerkeepError, unknown_choice, warn
from layerkeep.writing.rows import MOST_ROWS, Rows
from layerkeep.writing.text_rows import rows_in, tokenized_text
from layerkeep.writing.vocabulary import Vocabulary

_NAME = "your prompts"
_LEAST_ROOM, _SPARE_ROOM, _MOST_ROOM = 48, 16, 256
_LONGEST_TEXT = 256  # in tokens; a longer one is a document, and no prompt


def own_questions(
    given: Rows, label_column: str | None, words: Vocabulary, most: int | None, seed: int
) -> list[Question]:
    rows = _listed(given, label_column)
    questions, unasked = [], []
    for place in np.sort(np.argsort(noise.uniform(seed, np.arange(len(rows))))[: most or MOST_ROWS]).tolist():
        row = _labelled(rows[place], f"prompts=, row {place + 1}", label_column)
        if question := _question(row, words):
            questions.append(question)
        elif row.prompt or row.label or not isinstance(row.completion, str):
            unasked.append(row.place)
    if unasked:
        warn(
            f"{len(unasked)} of your rows were not asked, such as {unasked[0]}. They have no prompt, or "
            "are too long for the model to answer."
        )
    return questions


def _listed(given: Any, label_column: str | None) -> Sequence[Any]:
    if isinstance(given, str | os.PathLike):
        if label_column:
            return read_language_rows(os.fspath(given), needs_answers=False, label_column=label_column)
        return rows_in(given)
    if isinstance(given, Mapping) or hasattr(given, "iloc") or not isinstance(given, Iterable):
        raise LayerkeepError(
            f"prompts= is a {type(given).__name__}. Give a list of rows, a Dataset or a path."
        )
    rows: Any = given if isinstance(given, Sized) and hasattr(given, "__getitem__") else list(given)
    if not len(rows):
        raise LayerkeepError("prompts= is empty. Give at least one, or leave it out.")
    is_one_conversation = isinstance(rows[0], Mapping) and {"role", "content"} <= rows[0].keys()
    return [list(rows)] if is_one_conversation else rows


def _labelled(entry: Any, place: str, label_column: str | None) -> LanguageRow:
    if isinstance(entry, LanguageRow):
        return entry
    cells = (
        entry if isinstance(entry, Mapping) else {"messages" if isinstance(entry, list) else "text": entry}
    )
    # pandas gives NaN for a blank cell, which would be the answer "nan".
    cells = {
        key: None if isinstance(cell, float) and math.isnan(cell) else cell for key, cell in cells.items()
    }
    if label_column and label_column not in cells:
        raise LayerkeepError(f"{place}: {unknown_choice('column', label_column, cells)}")
    return language_row(cells, place)._replace(label=group_name(cells.get(label_column)))


def _question(row: LanguageRow, words: Vocabulary) -> Question | None:
    """The last turn of a conversation is its answer. A bare text is a prompt without one."""
    asked: Any
    if isinstance(row.prompt, str) and isinstance(row.completion, str):
        prompt, expected = (row.prompt, row.completion.strip()) if row.prompt else (row.completion, "")
        asked = [{"role": "user", "content": prompt}] if words.chats else prompt
    else:
        asked = [turn for part in row[:2] if isinstance(part, list) for turn in part]
        expected = _text_of(asked.pop()).strip() if asked[-1]["role"] == "assistant" else ""
        prompt = _text_of(asked[-1]) if asked else ""
    if not prompt.strip():
        return None
    ((tokens, _),) = tokenized_text(row._replace(prompt=asked, completion=[]), row.place, words, True)
    if words.chats:
        (_, usual), (_, direct) = words.template.usual, words.template.direct
        if direct.startswith(usual) and words.decode(tokens).endswith(usual):
            tokens += words.encode(direct.removeprefix(usual))
    is_document = (
        not row.prompt and isinstance(row.completion, str) and len(words.encode(prompt)) > _LONGEST_TEXT
    )
    if is_document or len(tokens) >= (words.context or math.inf):
        return None
    source: Source = "own" if expected else "unlabelled"
    room = min(max(_LEAST_ROOM, len(words.encode(expected)) + _SPARE_ROOM), _MOST_ROOM)
    return Question(row.label or _NAME, source, prompt, (*tokens,), "agrees", expected or None, room)


def _text_of(turn: Mapping[str, Any]) -> str:
    """Its content may be a list of parts."""
    if isinstance(content := turn.get("content") or "", list):
        return " ".join(str(part.get("text") or "") for part in content if isinstance(part, Mapping))
    return str(content)
