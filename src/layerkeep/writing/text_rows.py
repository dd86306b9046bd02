"""Rows that are not yet tokens: texts, conversations, and mappings in the shapes that trainers take."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from layerkeep.calling.prediction import IGNORED_LABEL
from layerkeep.data.language_tokens import labelled_tokens
from layerkeep.data.readers.language_rows import LanguageRow, language_row, read_language_rows
from layerkeep.data.readers.table_files import LOOSE_ENDINGS, TABLE_ENDINGS
from layerkeep.system.errors import LayerkeepError
from layerkeep.writing.vocabulary import Vocabulary

_LONGEST_BARE_PROMPT = 256
_ANY_ANSWER = {"role": "assistant", "content": "?"}  # so that a prompt is templated as when it has one


def rows_in(given: str | os.PathLike[str]) -> Sequence[LanguageRow | str]:
    """A string that names no file, and does not look as if it should, is one text."""
    name = os.fspath(given)
    is_sentence = len(name.split()) > 2 and not {"/", "\\"} & set(name)
    looks_like_a_file = name.lower().endswith((*TABLE_ENDINGS, *LOOSE_ENDINGS, ".gz")) and not is_sentence
    # Path.exists raises on a text that is too long for a name.
    if isinstance(given, os.PathLike) or looks_like_a_file or os.path.exists(name):  # noqa: PTH110
        return read_language_rows(name, needs_answers=False)
    return [name]


def tokenized_text(
    entry: Any, place: str, words: Vocabulary, as_turns: bool
) -> Iterator[tuple[list[int], list[int]]]:
    """Tokens and labels. A bare string may be a text or a prompt, so with `as_turns` it is taken as both."""
    row = _as_language_row(entry, place)
    if isinstance(text := row.completion, str):
        is_bare = isinstance(entry, str) or (as_turns and not row.prompt)
        if is_bare and (as_turns or not words.chats):
            tokens = words.start + words.encode(text)
            yield tokens, tokens
            if not words.chats or len(tokens) > min(_LONGEST_BARE_PROMPT, (words.context or math.inf) / 2):
                return
        if words.chats and (is_bare or as_turns or row.other_forms):
            asked, answer = (text, "") if is_bare else (row.prompt, text)
            answers = [{"role": "assistant", "content": answer}] if answer else []
            row = row._replace(prompt=[{"role": "user", "content": asked}], completion=answers)
    elif text and text[-1]["role"] not in ("assistant", "gpt"):
        row = row._replace(
            prompt=[*(row.prompt if isinstance(row.prompt, list) else []), *text], completion=[]
        )
    if row.completion:
        yield labelled_tokens(row, words.tokenizer)
        return
    if isinstance(row.prompt, str):
        tokens = words.start + words.encode(row.prompt)
    else:
        whole, labels = labelled_tokens(row._replace(completion=[_ANY_ANSWER]), words.tokenizer)
        tokens = whole[: labels.count(IGNORED_LABEL)]
    yield tokens, [IGNORED_LABEL] * len(tokens)


def _as_language_row(entry: Any, place: str) -> LanguageRow:
    if isinstance(entry, LanguageRow):
        return entry
    if isinstance(entry, str | list):
        return language_row({"text" if isinstance(entry, str) else "messages": entry}, place)
    if not isinstance(entry, Mapping):
        raise LayerkeepError(f"{place} is a {type(entry).__name__}. Give texts, conversations or mappings.")
    if "chosen" in entry:
        whole = "text" if isinstance(entry["chosen"], str) else "messages"
        entry = {**entry, "completion" if "prompt" in entry else whole: entry["chosen"]}
    elif "completion" in entry and entry.get("label") is False:
        entry = {**entry, "completion": None}
    return language_row(entry, place)
