"""Prompts that begin like the new task's, and that the base finishes in its own way."""

from collections.abc import Sequence
from typing import Any

from layerkeep.assessing.abilities.questions import Question
from layerkeep.assessing.abilities.shares import NEAR
from layerkeep.calling.measuring import measuring
from layerkeep.system.distributed import Ranks
from layerkeep.writing import sampler
from layerkeep.writing.openings import Openings
from layerkeep.writing.rows import Row
from layerkeep.writing.vocabulary import Vocabulary

_LENGTH, _ROOM = 36, 32
_TOKENS_AFTER_A_PLAIN_OPENING = 6


def near_questions(base: Any, words: Vocabulary, new: Sequence[Row], count: int, seed: int) -> list[Question]:
    """Without repeats, and without any that is a prompt of the new task."""
    openings = Openings(words, _LENGTH, seed)
    passages = openings.near(new, count)
    openings.fit(passages)
    plain_ends = [len(passage.tokens) + _TOKENS_AFTER_A_PLAIN_OPENING for passage in passages]
    with measuring(base):
        passages = sampler.finished(base, passages, words.padding, seed, count, Ranks())
    taught = {exchange.prompt.strip() for row in new for exchange in row.exchanges}
    questions = {}
    for passage, plain_end in zip(passages, plain_ends, strict=True):
        tokens = passage.tokens[: passage.answer_start or plain_end]
        if (prompt := words.exchanges(tokens, 0)[-1].prompt.strip()) not in taught:
            questions[prompt] = Question(NEAR, "near", prompt, (*tokens,), "agrees", None, _ROOM)
    return list(questions.values())
