"""A passage of tokens that a language model finishes: when a turn ends, and which tokens are scored."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from layerkeep.calling.prediction import IGNORED_LABEL

_ROWS_A_BATCH = 8

TokenBatches = list[dict[str, Tensor]]


@dataclass
class Passage:
    tokens: list[int]
    room: int
    """How many more tokens the model may write."""
    ends: frozenset[int] = frozenset()
    """The tokens that end a turn. Plain text runs on into the next document."""
    handover: list[int] = field(default_factory=list)
    """While the user's turn lasts: the template's tokens from there to the start of the answer."""
    answer_room: int = 0
    sentence_ends: frozenset[int] | None = None
    """With these, the user's turn is one sentence, and only the answer is scored."""
    temperature: float = 1.0
    answer_start: int | None = None
    """None for plain text."""
    taught: Sequence[int] = ()
    """The places of the tokens that the model did not write, and is to learn."""
    is_private: bool = False
    """Whether it holds words of the user's."""
    labels: list[int] = field(default_factory=list)
    """By default, only what the model chose itself is scored."""
    _due: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.labels = self.labels or [IGNORED_LABEL] * len(self.tokens)

    @property
    def most_steps(self) -> int:
        return self.room + len(self.handover)

    @property
    def is_finished(self) -> bool:
        return self.room == 0

    @property
    def is_scored(self) -> bool:
        return any(label != IGNORED_LABEL for label in self.labels[1:])

    def shorten_to(self, room: int) -> None:
        if room < self.room:
            self.room, self.answer_room = room, max(1, self.answer_room * room // self.room)

    def leave_free(self, start: int, stop: int) -> None:
        self.labels[start:stop] = [IGNORED_LABEL] * len(self.labels[start:stop])

    def extend(self, drawn: int) -> int:
        """Take the model's next token, or the template's in its place. Gives the one to go on from."""
        if self.handover and (drawn in self.ends or self.room <= self.answer_room):
            self._hand_over(self.handover)
        if self._due:
            self.tokens.append(self._due.pop(0))
            self.labels.append(IGNORED_LABEL)
            return self.tokens[-1]
        self.tokens.append(drawn)
        self.labels.append(IGNORED_LABEL if self.handover and self.sentence_ends is not None else drawn)
        self.room = 0 if drawn in self.ends else self.room - 1
        if self.handover and self.tokens[-len(self.handover) :] == self.handover:
            self._hand_over([])  # the model has spelled it out
        elif self.handover and drawn in (self.sentence_ends or ()):
            self._hand_over(self.handover)
        return drawn

    def _hand_over(self, due: list[int]) -> None:
        self._due, self.handover, self.answer_start = list(due), [], len(self.tokens) + len(due)
        if self.sentence_ends is not None:
            self.room = self.answer_room


def as_batches(passages: Sequence[Passage], padding: int) -> TokenBatches:
    """Passages of like length share a batch, which is padded on the right."""
    ordered, batches = sorted(passages, key=lambda passage: len(passage.tokens)), []
    for start in range(0, len(ordered), _ROWS_A_BATCH):
        rows = ordered[start : start + _ROWS_A_BATCH]
        columns = {
            "input_ids": ([row.tokens for row in rows], padding),
            "attention_mask": ([[1] * len(row.tokens) for row in rows], 0),
            "labels": ([row.labels for row in rows], IGNORED_LABEL),
        }
        width = len(rows[-1].tokens)
        batches.append(
            {
                key: torch.tensor([row + [filler] * (width - len(row)) for row in values])
                for key, (values, filler) in columns.items()
            }
        )
    return batches
