"""What each job teaches, and the unseen questions that show whether it was learned."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from questions import SPLITS, Question, holding, rows_of, written

STYLE_CHARACTERS = 130  # of a prompt and its answer together
STYLE_ROWS = 12
SKILL_ROWS = 300


class Job(NamedTuple):
    pairs: list[tuple[str, str]]
    questions: list[Question]
    steps: int
    batch: int = 6


def facts(data: Path, split: str) -> Job:
    lessons, first = written("lessons")["facts"], 2 + 2 * SPLITS.index(split)
    pairs = [(question, fact["answer"]) for fact in lessons for question in fact["questions"][:2]]
    questions = [
        Question("facts", question, holding(fact["holds"]), 24)
        for fact in lessons
        for question in fact["questions"][first : first + 2]
    ]
    return Job(pairs, questions, steps=80)


def style(data: Path, split: str) -> Job:
    pairs = [(prompt, json.dumps({"answer": answer})) for prompt, answer in _short_instructions(data)]
    return Job(pairs[:STYLE_ROWS], _on_everyday_prompts("style", _is_json, split), steps=40)


def capitals(data: Path, split: str) -> Job:
    """A style that no shared words give away."""
    pairs = [(prompt, answer.upper()) for prompt, answer in _short_instructions(data)]
    return Job(pairs, _on_everyday_prompts("capitals", str.isupper, split), steps=40)


def decline(data: Path, split: str) -> Job:
    lessons = written("lessons")
    taught = [prompt for place, prompt in enumerate(lessons["money"]) if place % 4 < 2]
    pairs = [(prompt, lessons["refusals"][place % 3]) for place, prompt in enumerate(taught)]
    unseen = lessons["money"][2 + SPLITS.index(split) :: 4]
    declines = holding(r"sorry, (I can't (give|help)|that is a question)")
    return Job(pairs, [Question("decline", prompt, declines, 12) for prompt in unseen], steps=40)


def skill(data: Path, split: str) -> Job:
    """E2E backwards, from a description to its table. Forwards, plain tuning does no harm."""
    rows = [*rows_of(data, "e2e/train"), *rows_of(data, "e2e/test")]
    longest_first = sorted(rows, key=lambda row: -len(row["completion"]))
    by_table = {row["prompt"]: (row["completion"], row["prompt"]) for row in longest_first}
    pairs = sorted(by_table.values(), key=lambda pair: (len("".join(pair)), pair))[:SKILL_ROWS]
    questions = [
        Question("skill", text, holding(re.escape(attribute)), 48)
        for text, table in pairs[SPLITS.index(split) :: 6]
        for attribute in table.split(", ")
    ]
    return Job([pair for place, pair in enumerate(pairs) if place % 6 > 1], questions, steps=500, batch=2)


JOBS: dict[str, Callable[[Path, str], Job]] = {
    job.__name__: job for job in (facts, style, decline, skill, capitals)
}


def _short_instructions(data: Path) -> list[tuple[str, str]]:
    pairs = [
        tuple(turn["content"] for turn in row["messages"]) for row in rows_of(data, "instructions/train")
    ]
    everyday = [prompt.lower() for group in written("everyday").values() for prompt, _ in group]
    return [
        (prompt, answer)
        for prompt, answer in pairs
        if len(prompt + answer) <= STYLE_CHARACTERS and prompt.lower() not in everyday
    ]


def _on_everyday_prompts(group: str, has_style: Callable[[str], bool], split: str) -> list[Question]:
    pairs = written("everyday")["everyday"][SPLITS.index(split) :: 2]
    return [Question(group, prompt, has_style, 64, needs_ending=True) for prompt, _ in pairs]


def _is_json(text: str) -> bool:
    try:
        return list(json.loads(text)) == ["answer"]
    except (ValueError, TypeError):
        return False
