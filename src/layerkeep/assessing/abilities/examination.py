"""Two language models answer the same questions, and their answers are laid side by side."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from layerkeep.assessing.abilities.answering import Respondent
from layerkeep.assessing.abilities.questions import Answer, Question
from layerkeep.assessing.abilities.shares import AGAINST_THE_BASE, Example, Mark

_FURTHER_ROOMS = 2
_MOST_EXAMPLES, _LEAST_EXAMPLES = 10, 3


class Pair(NamedTuple):
    question: Question
    before: Answer
    after: Answer

    @property
    def mark(self) -> Mark:
        question, before, after = self
        return Mark(question.ability, question.source, question.is_right(before), question.is_right(after))


def examined(base: Respondent, tuned: Respondent, questions: Sequence[Question]) -> list[Pair]:
    """Where just one answer is wrong and was cut off, it gets more room, so that a preamble is no loss."""
    begun = [(question, Answer()) for question in questions]
    pairs = [
        Pair(_against(question, before), before, after)
        for question, before, after in zip(questions, base.answers(begun), tuned.answers(begun), strict=True)
    ]
    marks = [pair.mark for pair in pairs]
    disputed = [place for place, mark in enumerate(marks) if mark.was_right != mark.is_right]
    pairs = _gone_on(base, pairs, "before", [place for place in disputed if marks[place].is_right])
    return _gone_on(tuned, pairs, "after", [place for place in disputed if marks[place].was_right])


def examples_of(base: Respondent, tuned: Respondent, pairs: Sequence[Pair]) -> list[Example]:
    """Lost answers, from the abilities in turns. If there are few, others that changed show the new style."""
    lost: dict[tuple[str, str], list[Pair]] = defaultdict(list)
    others = []
    for pair in pairs:
        if (mark := pair.mark).was_right and not mark.is_right:
            lost[mark.source, mark.ability].append(pair)
        elif mark.is_right and pair.before.text != pair.after.text:
            others.append(pair)
    # The user's own inputs come first, and then the abilities that lost most.
    groups = sorted(lost.values(), key=lambda own: (own[0].question.source == "checks", -len(own)))
    chosen = [pair for pair in chain(*zip_longest(*groups)) if pair][:_MOST_EXAMPLES]
    chosen.sort(key=lambda pair: pair.question.source in AGAINST_THE_BASE)  # those are less sure
    losses = len(chosen)
    chosen += others[: max(0, _LEAST_EXAMPLES - losses)]
    for respondent, side in ((base, "before"), (tuned, "after")):
        chosen = _gone_on(respondent, chosen, side, range(len(chosen)), is_whole=True)
    return [
        Example(
            ability=question.ability,
            prompt=question.prompt,
            expected=question.expected if question.source == "own" else None,
            before=before.text + "…" * (not before.has_ended),
            after=after.text + "…" * (not after.has_ended),
            is_lost=place < losses,
        )
        for place, (question, before, after) in enumerate(chosen)
    ]


def _against(question: Question, of_base: Answer) -> Question:
    has_no_answer = question.rule == "agrees" and question.expected is None
    return replace(question, expected=of_base.text) if has_no_answer else question


def _gone_on(
    respondent: Respondent, pairs: Sequence[Pair], side: str, places: Sequence[int], is_whole: bool = False
) -> list[Pair]:
    begun = [(pairs[place].question, getattr(pairs[place], side)) for place in places]
    rooms = 1 if is_whole else _FURTHER_ROOMS
    longer: dict[int, Any] = dict(zip(places, respondent.answers(begun, rooms, is_whole), strict=True))
    return [
        pair._replace(**{side: longer[place]}) if place in longer else pair
        for place, pair in enumerate(pairs)
    ]
