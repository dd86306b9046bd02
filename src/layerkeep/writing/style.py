"""Telling a change that is wanted on every answer from forgetting, and leaving it free.

The model is a poor teacher inside a frame that it would never write. So its predictions are recorded on its
own plain answer, and then held on the same answer with the frame put around it. The frame
is taught there too: merely left free, it would be learned only for the new task's own inputs.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median, median_low
from typing import Any

import torch

from layerkeep.calling.packing import input_device
from layerkeep.calling.prediction import IGNORED_LABEL
from layerkeep.system.errors import warn
from layerkeep.writing.chat_template import Exchange, shared_start
from layerkeep.writing.passages import Passage
from layerkeep.writing.vocabulary import Vocabulary

_SHARED_BY = 0.9  # of the answers
_PROMPTS_FOR_A_STOCK_ANSWER = 3
_ROWS_TRIED = 7
_CONTENT_TOKENS = 6
_MOST_TOKENS_READ = 512
# In nats. Without `{"answer": "` an answer still reads as one. Without "Sorry, I can't" it does not.
_MOST_NEED_OF_A_FRAME = 6.0
_UNUSUAL_OPENING = 4.0
_FREE_OPENING_TOKENS = 2
_SIGN_OFF = re.compile(r"[.?!]\s|\s*\n")
_TOOL_CALL = re.compile(r'tool_?call|to=functions|"(arguments|parameters)"', re.IGNORECASE)
_SENTENCE_BREAK = re.compile(r"[.?]\s")


@dataclass(frozen=True)
class Style:
    opening: str = ""
    """What the new answers begin with, and the spaces after that."""
    closing: str = ""
    sentences: int = 1
    """How many most of them have before that closing."""
    is_unspoken: bool = False
    """No shared words mark it, as with capitals or another language. The drift then counts it too."""

    def __str__(self) -> str:
        return "how an answer begins" if self.is_unspoken else repr(f"{self.opening}…{self.closing}")

    def applied(self, passage: Passage, words: Vocabulary) -> Passage:
        """Leaves the style free in `passage`, and gives the same passage in that style."""
        if (start := passage.answer_start) is None or not (answer := passage.tokens[start:]):
            return passage
        if self.is_unspoken:
            passage.leave_free(start, start + _FREE_OPENING_TOKENS)
        for place, token in enumerate(answer, start) if self.closing or self.is_unspoken else ():
            if token in words.ends or not any(map(str.isalnum, words.decode([token]))):
                passage.leave_free(place, place + 1 + (token in words.sentence_ends))  # it may close here
        if words.decode(answer).lstrip().startswith(self.opening.rstrip() or "\0"):
            return passage
        head, opening, first = self._head(passage.tokens[:start], answer[0], words)
        tail, last = self._tail(answer, words)
        if words.context and start + len(head) + last - first + len(tail) > words.context:
            tail, last = [], max(first, min(last, words.context - start - len(head) + first))
        passage.leave_free(start, start + first)
        passage.leave_free(start + last, len(passage.tokens))
        tokens = [*passage.tokens[:start], *head, *answer[first:last], *tail]
        unscored = [IGNORED_LABEL] * len(head), [IGNORED_LABEL] * len(tail)
        labels = [*passage.labels[:start], *unscored[0], *passage.labels[start:][first:last], *unscored[1]]
        taught = [*range(start, start + opening), *range(len(tokens) - len(tail), len(tokens))]
        return replace(
            passage,
            tokens=tokens,
            labels=labels,
            taught=taught,
            is_private=passage.is_private or bool(taught),
        )

    def _head(self, before: list[int], word: int, words: Vocabulary) -> tuple[list[int], int, int]:
        """Its tokens, how many of them are the opening's, and whether they replace the answer's first."""
        if not self.opening:
            return [], 0, 0
        spelling = words.spelling(before, word)
        opening = " " * spelling.startswith(" ") + self.opening + " " * self.opening[-1].isalnum()
        head = words.continuation(before, opening.rstrip())
        joined = words.continuation(before, opening + spelling.lstrip())
        if word in words.ends or joined == [*head, word]:
            return head, len(head), 0
        return joined, len(shared_start([head, joined])), 1  # after a space, a word is another token

    def _tail(self, answer: list[int], words: Vocabulary) -> tuple[list[int], int]:
        """With how many of the answer's tokens stay before it. An answer that is cut short gets none."""
        stops = [
            place
            for place, (token, following) in enumerate(pairwise(answer))
            if place and token in words.sentence_ends
            if following in words.ends or words.spelling([token], following)[:1].isspace()
        ]
        if self.closing and stops and (len(stops) >= self.sentences or answer[stops[-1] + 1] in words.ends):
            stop = stops[: self.sentences][-1]
            mark = words.spelling(answer[:stop], answer[stop])
            return words.continuation(answer[:stop], mark.removesuffix(self.closing[0]) + self.closing), stop
        return [], len(answer)


def wanted_style(
    model: Any, words: Vocabulary, exchanges: Sequence[Exchange], everywhere: bool | None
) -> Style | None:
    """It is read from the new rows before the model is trained on any."""
    answered = sorted({each for each in exchanges if each.answer and each.template})
    if everywhere is False or not (answered or everywhere):
        return None
    answers = [each.answer for each in exchanges if each.answer and each.template]
    opening, closing = (
        _nearly_shared_start(answers),
        _nearly_shared_start([answer[::-1] for answer in answers])[::-1],
    )
    closing = "" if closing.strip() in ("", ".", "!", "?", "。") or closing == opening else closing
    if not opening and not _SIGN_OFF.match(closing):  # such as a unit, which belongs to its sentence
        closing = ""
    sentences = median_low([1 + len(_SENTENCE_BREAK.findall(answer)) for answer in answers] or [1])
    style = Style(opening, closing, sentences)
    if everywhere and not opening:
        warn(
            "The new answers share no opening, so answers in their style are not protected. Check them with "
            "layerkeep audit, or add rows in that style on other topics to the data."
        )
    if everywhere:
        return replace(style, is_unspoken=not opening)
    if (
        _TOOL_CALL.search(opening)
        or _are_stock_answers(answered)
        or len(answers) < _PROMPTS_FOR_A_STOCK_ANSWER
    ):
        return None
    tried = answered[:: max(1, len(answered) // _ROWS_TRIED)][:_ROWS_TRIED]
    if opening and median(_need_of(style, model, words, each) for each in tried) <= _MOST_NEED_OF_A_FRAME:
        return style
    if median(_oddness(model, words, each) for each in tried) > _UNUSUAL_OPENING:
        warn(
            "The new answers begin in a way that the model would not choose, and that may be a style or a "
            "skill. It will be learned only for inputs like the new ones. If every answer should change, as "
            "to another format, language or voice, pass everywhere=True. If not, pass everywhere=False."
        )
    return style if closing and not opening else None


def _nearly_shared_start(answers: Sequence[str]) -> str:
    """The longest that nearly all of them have, without a piece of a word."""
    start, alike = "", list(answers)
    while counts := Counter(answer[len(start)] for answer in alike if len(answer) > len(start)):
        character, count = counts.most_common(1)[0]
        if count < _SHARED_BY * len(answers):
            break
        alike = [answer for answer in alike if answer.startswith(start + character)]
        start = shared_start(alike)
    while start[-1:].isalnum() and any(answer[len(start) :][:1].isalnum() for answer in alike):
        if not start[-1].isascii():  # some scripts put no spaces between words
            break
        start = start[:-1]
    return start


def _are_stock_answers(exchanges: Sequence[Exchange]) -> bool:
    """A few whole answers for many prompts are a behaviour, such as declining, for those prompts alone."""
    answers = {each.answer for each in exchanges}
    is_whole = all(each.has_ended for each in exchanges)
    return is_whole and (len(answers) == 1 or len(answers) * _PROMPTS_FOR_A_STOCK_ANSWER <= len(exchanges))


def _need_of(style: Style, model: Any, words: Vocabulary, exchange: Exchange) -> float:
    """How much likelier the content's first tokens are after the opening than as an answer of their own."""
    content = exchange.answer.removeprefix(style.opening).removesuffix(style.closing).strip()
    if not (alone := words.encode(content)[:_CONTENT_TOKENS]):
        return 0.0
    framed = words.encode(style.opening + words.decode(alone))
    start = len(shared_start([words.encode(style.opening.rstrip()), framed]))
    likelihoods = [
        _predictions(model, words, exchange, tokens)[range(first, len(tokens)), tokens[first:]].sum().item()
        for tokens, first in ((framed, start), (alone, 0))
    ]
    return float(likelihoods[0] - likelihoods[1])


def _oddness(model: Any, words: Vocabulary, exchange: Exchange) -> float:
    """The surprise at the answer's first token, beyond what the model expects of its own."""
    first = words.encode(exchange.answer)[:1]
    (predicted,) = _predictions(model, words, exchange, first)
    return float(-predicted[first] - torch.special.entr(predicted.exp()).sum())


def _predictions(model: Any, words: Vocabulary, exchange: Exchange, answer: list[int]) -> torch.Tensor:
    """The log-probabilities before each token of `answer`."""
    assert exchange.template is not None
    tokens = words.encode(exchange.prompt.join(exchange.template)) + answer[:-1]
    inputs = torch.tensor([tokens[-min(words.context or _MOST_TOKENS_READ, _MOST_TOKENS_READ) :]])
    logits: torch.Tensor = model(input_ids=inputs.to(input_device(model))).logits
    return logits[0, -len(answer) :].float().log_softmax(-1)
