"""A language model's data, from a table in one of the shapes that trainers take."""

import ast
import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from layerkeep.data.readers import sources
from layerkeep.data.readers.columns import Columns, column_key
from layerkeep.data.readers.labels import class_name
from layerkeep.data.readers.shards import tables_of
from layerkeep.data.readers.table_files import Shard, open_shard, table_ending
from layerkeep.data.readers.text_files import MAX_FIELD, lines_of
from layerkeep.system.errors import LayerkeepError, unknown_choice, warn
from layerkeep.system.user_text import listing

Messages: TypeAlias = list[dict[str, Any]]
Form: TypeAlias = tuple[str | Messages, str | Messages]
"""A prompt and its completion."""

# The first that a table has decides.
_SHAPES = (
    ("prompt", "completion"),
    ("messages",),
    ("conversations",),
    ("text",),
    ("instruction", "input", "output"),
    ("instruction", "output"),
    ("input", "output"),
    ("question", "answer"),
    ("prompt", "answer"),
    ("prompt", "response"),
    ("prompt", "output"),
    ("question", "response"),
    ("instruction", "input", "response"),
    ("instruction", "response"),
)
_PROMPTS_ALONE = (("prompt",), ("instruction", "input"), ("instruction",), ("input",), ("question",))
_CONVERSATIONS = ("messages", "conversations")
_ANSWERS = {"output", "answer", "response"}  # which trainers put after a prompt in several ways
_SCORED = ("completion", *_ANSWERS, "text", *_CONVERSATIONS)
_FOR_THE_TEMPLATE = ("tools", "chat_template_kwargs")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_REMEDY = (
    "Give a table with the column text, messages or conversations, or with prompt and completion, or with "
    "output beside instruction or input, or with question and answer."
)


class LanguageRow(NamedTuple):
    prompt: str | Messages
    """Empty where the whole row is scored."""
    completion: str | Messages
    """Empty for a prompt without an answer."""
    place: str
    template_options: Mapping[str, Any] = {}
    """Keywords for `apply_chat_template`, such as `tools`."""
    other_forms: Mapping[str, Form] = {}
    """By name, what other trainers make of the row, where its shape leaves that open."""
    label: str = ""
    """Of the group that it is in, if a column of those was named."""


@dataclass(frozen=True)
class _LanguageColumns(Columns):
    """Lets the readers of tables find the header, the separator and the sheet by these shapes' names."""

    keeps_spaces: bool = True

    def recognised(self, cells: Sequence[str]) -> int:
        if self.input:
            return super().recognised(cells)
        shape = _shape_of(cells, _SHAPES + _PROMPTS_ALONE)
        has_label = column_key(self.label or "") in set(map(column_key, cells)) - {""}
        return min(2, len(shape or ()) + has_label)

    def surely_named(self, cells: Sequence[str]) -> bool:
        """A sample may well have a cell that reads "text"."""
        return super().surely_named(cells) if self.input else self.recognised(cells) == 2 or "text" in cells


def read_language_rows(
    source: str,
    text_column: str | None = None,
    *,
    needs_answers: bool = True,
    label_column: str | None = None,
) -> list[LanguageRow]:
    """`source` is a file, a folder or pattern of shards, or a data set on the Hub.

    Without `needs_answers`, a table may hold prompts alone, and a completion may be blank.
    """
    with sources.explained(source):
        rows = list(_rows(source, _LanguageColumns(text_column, label_column, "text"), needs_answers))
    if not rows:
        raise LayerkeepError(f"{source} holds no samples. Give data with at least one.")
    return rows


def language_row(cells: Mapping[str, Any], place: str) -> LanguageRow:
    """A row that is in memory, with or without an answer."""
    if (shape := _shape_of(list(cells), _SHAPES + _PROMPTS_ALONE)) is None:
        raise LayerkeepError(f"{place} has the columns {listing(list(cells))}. {_REMEDY}")
    by_key = {column_key(name): cell for name, cell in cells.items()}
    return _row({name: by_key[name] for name in (*shape, *_FOR_THE_TEMPLATE) if name in by_key}, place, False)


def _rows(source: str, columns: Columns, needs_answers: bool) -> Iterator[LanguageRow]:
    files = tables_of(source, _REMEDY)
    if isinstance(files, Shard):
        yield from _of_table(files, columns, needs_answers)
        return
    for file in files:
        if table_ending(file) == ".txt" and not (columns.input or columns.label):
            lines = enumerate(map(str.strip, lines_of(file)), start=1)
            yield from (_row({"text": line}, f"{file}, row {number}") for number, line in lines if line)
            continue
        with open_shard(file, columns) as table:
            yield from _of_table(table, columns, needs_answers)


def _shape_of(names: Sequence[str], shapes: Sequence[tuple[str, ...]]) -> tuple[str, ...] | None:
    keys = set(map(column_key, names))
    return next((shape for shape in shapes if keys.issuperset(shape)), None)


def _of_table(table: Shard, columns: Columns, needs_answers: bool) -> Iterator[LanguageRow]:
    keys, text_column = [column_key(name) for name in table.columns], next(iter(columns.inputs), None)
    if columns.label and column_key(columns.label) not in keys:
        raise LayerkeepError(f"{table.name}: {unknown_choice('column', columns.label, table.columns)}")
    shapes = _SHAPES if needs_answers else _SHAPES + _PROMPTS_ALONE
    shape = _shape_of(keys, [(column_key(text_column),)] if text_column else shapes)
    if shape is None:
        raise LayerkeepError(
            f"{table.name} has the columns {listing(table.columns)}. {_REMEDY} "
            "Or name the column of texts with --input-column."
        )
    if text_column and shape[0] in (whole := _shape_of(keys, _SHAPES) or ())[:-1]:
        warn(
            f"{text_column} holds only the prompts of {table.name}, so the answers in {whole[-1]} are not "
            "scored. To score them, leave out --input-column."
        )
    names = [*shape, *(name for name in _FOR_THE_TEMPLATE if name in keys)]
    roles = ["text", *names[1:]] if text_column and shape[0] not in _CONVERSATIONS else names
    labels = [column_key(columns.label)] if columns.label else []
    if labels and labels[0] in names:
        raise LayerkeepError(f"{columns.label} holds the texts of {table.name}. Give another --label-column.")
    for number, cells in table.rows([keys.index(name) for name in (*names, *labels)]):
        if any(cell not in (None, "", []) for cell in cells[: len(shape)]):  # plain text has blank rows
            row = _row(
                dict(zip(roles, cells, strict=False)),
                f"{table.name}, row {number}",
                needs_answers,
                table.typed,
            )
            yield row._replace(label=group_name(cells[-1])) if labels else row


def group_name(cell: Any) -> str:
    return "" if cell is None else class_name(str(cell))


def _row(cells: dict[str, Any], place: str, needs_answers: bool = True, typed: bool = True) -> LanguageRow:
    options = _template_options(cells.pop("tools", None), cells.pop("chat_template_kwargs", None), place)
    optional = {"input"} if "instruction" in cells else set()
    optional |= set() if needs_answers else {"completion", *_ANSWERS}
    parts = {
        name: _content(name, cell, place, typed)
        for name, cell in cells.items()
        if name not in optional or cell not in (None, "", [])
    }
    if len(set(map(type, parts.values()))) > 1:
        raise LayerkeepError(f"{place} mixes a text with messages. Give all its columns in one form.")
    asked = [part for name, part in parts.items() if name not in _SCORED]
    answer: Any = next((part for name, part in parts.items() if name in _SCORED), "")
    if all(isinstance(part, str) for part in parts.values()):
        others = _as_instructed(asked, answer) if _ANSWERS & parts.keys() else {}
        return LanguageRow("\n".join(asked), answer, place, options, others)

    def with_roles(roles: Mapping[str, str]) -> Form:
        prompt = [_in_chatml(turn, roles) for part in asked for turn in part]
        return prompt, [_in_chatml(turn, roles) for turn in answer]

    usual, as_in_trl = with_roles(_SHAREGPT_ROLES), with_roles({})
    return LanguageRow(*usual, place, options, {} if as_in_trl == usual else {"ShareGPT's roles": as_in_trl})


def _as_instructed(asked: list[str], answer: str) -> dict[str, Form]:
    context = ", paired with an input that provides further context" * (len(asked) > 1)
    sections = zip(("Instruction", "Input"), asked, strict=False)
    alpaca = (
        f"Below is an instruction that describes a task{context}. Write a response that appropriately "
        "completes the request.\n\n" + "".join(f"### {title}:\n{text}\n\n" for title, text in sections)
    )
    user, assistant = {"role": "user", "content": "\n".join(asked)}, {"role": "assistant", "content": answer}
    return {
        "Alpaca's prompt": (f"{alpaca}### Response:\n", answer),
        "the chat template": ([user], [assistant]),
    }


def _in_chatml(turn: dict[str, Any], roles: Mapping[str, str]) -> dict[str, Any]:
    renamed = {{"from": "role", "value": "content"}.get(key, key): value for key, value in turn.items()}
    return renamed | {"role": roles.get(renamed["role"], renamed["role"])}


def _template_options(tools: Any, keywords: Any, place: str) -> dict[str, Any]:
    tools, keywords = _unpacked(tools) or [], _unpacked(keywords) or {}
    if not isinstance(tools, list) or not isinstance(keywords, dict):
        raise LayerkeepError(
            f"{place}: tools must be a list, and chat_template_kwargs an object. Mend or remove the row."
        )
    # Parquet gives each row the keys of all the others, as nulls.
    given = {key: value for key, value in keywords.items() if value is not None}
    return {"tools": tools} | given if tools else given


def _content(column: str, cell: Any, place: str, typed: bool) -> Any:
    """Spaces and line breaks stay as they are, since they are tokens that the model was tuned on."""
    if len(cell if isinstance(cell, str) else str(cell)) > MAX_FIELD:
        raise LayerkeepError(f"The {column} at {place} has more than {MAX_FIELD:,} characters. Shorten it.")
    turns = _unpacked(cell) if column in _CONVERSATIONS or not typed else cell
    if isinstance(turns, list) and turns and all(map(_is_message, turns)):
        return turns
    if isinstance(cell, str | int | float) and column not in _CONVERSATIONS:
        return str(cell).encode(errors="replace").decode()
    wanted = "a list of messages with a role and a content" if column in _CONVERSATIONS else "a text"
    raise LayerkeepError(f"{place}: {column} must be {wanted}, and is {cell!r:.40}. Mend or remove the row.")


def _unpacked(cell: Any) -> Any:
    """A list or an object that stands in a cell as JSON, or as Python prints it, which pandas writes."""
    for parse in (json.loads, ast.literal_eval) if isinstance(cell, str) and cell[:1] in "[{" else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    return cell


def _is_message(turn: Any) -> bool:
    """A chat template writes what is missing as an empty text, or as "None"."""
    if not isinstance(turn, dict) or not isinstance(role := turn.get("role", turn.get("from")), str):
        return False
    return bool(role) and (turn.get("content", turn.get("value")) is not None or bool(turn.get("tool_calls")))
