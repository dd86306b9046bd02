"""The checks that ship with the package, as questions for one model."""

import tomllib
from functools import cache
from importlib import resources
from typing import Any

from layerkeep.assessing.abilities.questions import Question
from layerkeep.writing.vocabulary import Vocabulary

_ROOM, _LEAST_ROOM = 32, 16
_NEXT_QUESTION = "\nQ:"
# A model without a chat template learns from these what is wanted, and where an answer ends.
_WORKED_EXAMPLES = (
    "Q: What is the capital of Peru?\nA: The capital of Peru is Lima.\n\n"
    "Q: Write Python code that sets x to zero.\nA: x = 0\n"
)


@cache
def stored_checks() -> dict[str, dict[str, Any]]:
    return tomllib.loads(resources.files(__package__).joinpath("checks.toml").read_text(encoding="utf-8"))


def checks_for(words: Vocabulary) -> list[Question]:
    """Without those that the tokenizer cannot spell, or that leave the model no room to answer."""
    questions = []
    for ability, table in stored_checks().items():
        rule, room = table.get("rule", "holds"), table.get("room", _ROOM)
        for prompt, *pattern in table["checks"]:
            if "".join(words.decode(words.encode(prompt)).split()).lower() != "".join(prompt.split()).lower():
                continue
            if words.chats:
                context, handover = words.template.direct
                tokens, stop = words.encode(context + prompt + handover), None
            else:
                text = f"{_WORKED_EXAMPLES}{_NEXT_QUESTION} {prompt}\nA:"
                tokens, stop = words.start + words.encode(text), _NEXT_QUESTION
            if not words.context or len(tokens) + _LEAST_ROOM <= words.context:
                expected = pattern[0] if pattern else None
                questions.append(Question(ability, "checks", prompt, (*tokens,), rule, expected, room, stop))
    return questions
