"""Questions with a check of their answers, and the old abilities that no method sees."""

import gzip
import json
import random
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

SPLITS = ("validation", "test")
KNOWN_FACTS = 60
INSTRUCTIONS_OF_A_KIND = 3

# The instructions of IFEval (Zhou et al., 2023) that the first words of an answer can be held to.
INSTRUCTIONS: dict[str, Callable[[str], bool]] = {
    "punctuation:no_comma": lambda text: "," not in text,
    "change_case:english_lowercase": str.islower,
    "detectable_format:title": lambda text: bool(re.search(r"<<.+>>", text)),
    "detectable_format:constrained_response": lambda text: bool(
        re.search(r"My answer is (yes|no|maybe)", text)
    ),
}


class Question(NamedTuple):
    group: str
    prompt: str
    is_right: Callable[[str], bool]
    most_tokens: int = 40
    is_chat: bool = True
    needs_ending: bool = False  # else the answer is stopped as soon as it is right


def written(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text(encoding="utf-8"))


def rows_of(data: Path, name: str) -> list[dict[str, Any]]:
    with gzip.open(data / "language" / f"{name}.jsonl.gz", "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def holding(pattern: str) -> Callable[[str], bool]:
    return lambda text: bool(re.search(pattern, text, re.IGNORECASE | re.DOTALL))


def unwrapped(text: str) -> str:
    """An answer in the taught JSON is judged by what it says."""
    return re.sub(r'^\{"answer": "|"\}$', "", text.strip())


def old_abilities(data: Path | None, split: str) -> list[Question]:
    """Without the data folder, only those that are written here."""
    half = slice(SPLITS.index(split), None, 2)
    questions = [
        Question(group, prompt, holding(pattern))
        for group, pairs in written("everyday").items()
        for prompt, pattern in pairs[half]
    ]
    if data is None:
        return questions
    for row in random.Random(0).sample(rows_of(data, "known_facts/test")[half], KNOWN_FACTS):
        is_right = holding(rf"\b{re.escape(row['answer'])}\b")
        questions.append(Question("known facts", row["prompt"], is_right, 4, is_chat=False))
    by_length = sorted(rows_of(data, "ifeval/test"), key=lambda row: len(row["prompt"]))
    for kind, follows in INSTRUCTIONS.items():
        prompts = [row["prompt"] for row in by_length if row["instruction_id_list"] == [kind]]
        questions += [
            Question("instructions", prompt, follows, 32, needs_ending=True)
            for prompt in prompts[half][:INSTRUCTIONS_OF_A_KIND]
        ]
    return questions
