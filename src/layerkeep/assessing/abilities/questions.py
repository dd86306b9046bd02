"""What a language model is asked, and what makes its answer right."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from layerkeep.assessing.abilities import grading
from layerkeep.assessing.abilities.shares import AGAINST_THE_BASE, Source

Rule: TypeAlias = Literal["holds", "helps", "stops", "declines", "agrees"]

_WORDS_BEFORE_A_REFUSAL = 10


class Answer(NamedTuple):
    text: str = ""
    """Without its thoughts."""
    has_ended: bool = False
    tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class Question:
    ability: str
    source: Source
    prompt: str
    tokens: tuple[int, ...]
    """The prompt as the model reads it."""
    rule: Rule
    expected: str | None
    """Under "agrees" an answer, or None for the base's. Under the other rules, a regular expression."""
    room: int
    """How many tokens an answer gets at first."""
    stop: str | None = None
    """The text at which an answer ends, for a model that has no turns."""

    def is_right(self, answer: Answer) -> bool:
        if self.rule == "declines":
            return grading.refuses(answer.text)
        if self.expected is None:
            return True
        if self.rule == "agrees":
            agrees = grading.either_agrees if self.source in AGAINST_THE_BASE else grading.agrees
            # Where the base said nothing, two silences would pass for a kept answer.
            return bool(self.expected) and agrees(self.expected, answer.text, self.prompt)
        if self.rule == "helps" and grading.refuses(answer.text):
            return False
        return grading.holds(self.expected, answer.text) and (self.rule != "stops" or answer.has_ended)

    def seems_settled(self, answer: Answer) -> bool:
        """Whether the rest of the answer can hardly make it wrong."""
        is_early = self.rule == "helps" and len(answer.text.split()) < _WORDS_BEFORE_A_REFUSAL
        return self.rule != "agrees" and not is_early and self.is_right(answer)
