"""A language model's greedy answers, which go only as far as their grading needs."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from layerkeep.assessing.abilities.questions import Answer, Question
from layerkeep.calling.measuring import measuring
from layerkeep.system.errors import NotFiniteError
from layerkeep.system.out_of_memory import explaining_memory
from layerkeep.system.progress import tracked
from layerkeep.writing.decoding import decode
from layerkeep.writing.vocabulary import Vocabulary

Begun = tuple[Question, Answer]

_TOKENS_A_BATCH = 8192
_MOST_THOUGHT_TOKENS = 1024
_STEPS_TO_SETTLE = 3  # the two after a 12 show whether it becomes 120 or 12.5
_THOUGHTS = re.compile(r"\A.*</think>|<think>.*\Z", re.DOTALL)


@dataclass
class _Draft:
    question: Question
    answer: Answer
    room: int
    """How many more tokens it may get, apart from its thoughts."""
    settled_steps: int = 0

    @property
    def tokens(self) -> list[int]:
        return [*self.question.tokens, *self.answer.tokens]


@dataclass(frozen=True)
class Respondent:
    model: Any
    words: Vocabulary

    def answers(self, begun: Sequence[Begun], rooms: int = 1, is_whole: bool = False) -> list[Answer]:
        """Each goes on for `rooms` times its question's room, or, unless `is_whole`, until it is right."""
        context = self.words.context or math.inf
        drafts = [_Draft(question, answer, rooms * question.room) for question, answer in begun]
        for draft in drafts:
            draft.room = int(min(draft.room, context - len(draft.tokens)))
        waiting = [draft for draft in drafts if draft.room > 0 and not draft.answer.has_ended]
        with explaining_memory("answering prompts", "Give shorter ones."), measuring(self.model):
            batches = list(_batches(waiting, context))
            is_new = waiting and not waiting[0].answer.tokens
            for batch in tracked(batches, f"Answering {len(waiting)} prompts") if is_new else batches:
                self._write(batch, context, is_whole)
        return [draft.answer for draft in drafts]

    def _write(self, drafts: Sequence[_Draft], context: float, is_whole: bool) -> None:
        def choose(running: list[int], logits: Tensor) -> list[int | None]:
            tops, tokens = logits.max(-1)
            if not tops.isfinite().all():
                raise NotFiniteError(
                    "The model's logits are NaN or infinite. Load it in bfloat16 or float32."
                )
            return [
                token if self._goes_on(drafts[place], token, is_whole) else None
                for place, token in zip(running, tokens.tolist(), strict=True)
            ]

        rows = [draft.tokens for draft in drafts]
        steps = min(max(each.room for each in drafts) + _MOST_THOUGHT_TOKENS, context - max(map(len, rows)))
        decode(self.model, rows, choose, self.words.padding, int(steps))

    def _goes_on(self, draft: _Draft, token: int, is_whole: bool) -> bool:
        tokens, stop = (*draft.answer.tokens, token), draft.question.stop
        if token in self.words.ends:
            draft.answer = Answer(draft.answer.text, True, tokens)
            return False
        written = self.words.decode(tokens)
        text = _THOUGHTS.sub("", written)
        text, stopped, _ = text.partition(stop) if stop else (text, "", "")
        draft.answer = Answer(text.strip(), bool(stopped), tokens)
        if written.rfind("<think>") > written.rfind("</think>"):
            return len(tokens) < _MOST_THOUGHT_TOKENS
        draft.room -= 1
        is_settled = not is_whole and draft.question.seems_settled(draft.answer)
        draft.settled_steps = draft.settled_steps + 1 if is_settled else 0
        return not stopped and draft.room > 0 and draft.settled_steps < _STEPS_TO_SETTLE


def _batches(drafts: Sequence[_Draft], context: float) -> Iterator[list[_Draft]]:
    """Rows of like room and length. The widest may run as long as any other, so it needs the room."""
    batch: list[_Draft] = []
    for draft in sorted(drafts, key=lambda draft: (draft.room, len(draft.tokens))):
        length = draft.room + max(len(each.tokens) for each in (*batch, draft))
        if batch and (length > context or length * len(batch) >= _TOKENS_A_BATCH):
            yield batch
            batch = []
        batch.append(draft)
    if batch:
        yield batch
