"""How the passages begin: from nothing, near the new task's inputs, or with inputs that the user keeps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from layerkeep.calling import noise
from layerkeep.calling.prediction import IGNORED_LABEL
from layerkeep.system.errors import LayerkeepError
from layerkeep.writing.chat_template import Exchange, Template, shared_end, shared_start
from layerkeep.writing.passages import Passage
from layerkeep.writing.rows import Row
from layerkeep.writing.vocabulary import Vocabulary

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

_USER_SHARE = 1 / 3  # of a conversation's tokens, at most
_NEAR_USER_SHARE = 4 / 9
_NEAR_TEMPERATURE = 0.7  # answers are judged by the likeliest tokens, so the passages stay close to those
# Left to itself, a chat model asks few kinds of question. After "" it may use any language.
_GENERAL_OPENINGS = (
    *("Who", "What", "When", "Where", "Which", "Why", "How", "How many", "In", "Is"),
    *("Write", "Name", "Explain", "Tell me", "Can you", "I", "", "", ""),
)
_MOST_OPENING_TOKENS = 3
_MOST_KEPT_TOKENS, _MOST_KEPT_PIECES = 256, 8
_MOST_REPEATS_OF_A_KEPT_ROW = 8


class Openings:
    def __init__(self, vocabulary: Vocabulary, length: int, seed: int) -> None:
        self._words, self._length, self._seed = vocabulary, length, seed
        self._answer_room = max(1, length - round(_NEAR_USER_SHARE * length))

    def general(self, count: int, is_brief: bool) -> list[Passage]:
        """Conversations and plain text in turns. Brief ones have the form of near passages."""
        words, passages, turns = self._words, [], 3 if is_brief else 2
        for place in range(count):
            if not words.chats or (words.writes_plain_text and place % turns == 1):
                # A random first token spreads the passages over more topics than a fixed start does.
                size = min(words.tokenizer.vocab_size, words.size)
                tokens = [*words.start, self._drawn(size, place, -1)]
                room = self._answer_room if is_brief else self._length - len(tokens)
                passages.append(Passage(tokens, max(1, room)))
            elif is_brief:
                opening = _GENERAL_OPENINGS[(self._seed + place) % len(_GENERAL_OPENINGS)]
                passages.append(self._question(words.template.direct, opening))
            else:
                passages.append(self._conversation())
        return passages

    def near(self, rows: Sequence[Row], count: int) -> list[Passage]:
        """Each begins like a new row, under its system prompt, and then goes its own way."""
        words, passages = self._words, []
        asked = sorted((each for row in rows for each in row.exchanges), key=lambda each: each.prompt)
        plain = _shared_template([each for each in asked if each.template is None])
        # Some templates put the system prompt into the user's first turn.
        firsts = [row.exchanges[0] for row in rows if row.exchanges[0].template]
        preamble = "".join(_shared_template(firsts).context.rpartition("\n\n")[:2])
        longest = words.context - min(self._length, words.context // 2) if words.context else math.inf
        for place in range(count):
            prompt, _, _, own = asked[(place * len(asked) + self._drawn(len(asked), place, -2)) // count]
            template = Template(own.context + preamble, own.handover) if own else plain
            prompt = prompt.removeprefix(preamble if own else plain.context)
            opening = self._opening(prompt, 1 + self._drawn(_MOST_OPENING_TOKENS, place, -3))
            passage = self._question(template, opening, [] if own else words.start)
            if len(passage.tokens) > longest:
                passage = self._question(words.template.direct if own else Template("", ""), opening)
            passages.append(replace(passage, is_private=True))
        return passages

    def kept(self, rows: Sequence[Row], least: int) -> list[Passage]:
        """A prompt is answered, and a text is scored. A few rows are repeated, so that steps meet them."""
        passages = [passage for row in rows for passage in self._kept(row)]
        repeats = min(max(1, least // max(1, len(passages))), _MOST_REPEATS_OF_A_KEPT_ROW)
        return [
            replace(each, tokens=list(each.tokens), labels=list(each.labels), is_private=True)
            for each in passages * repeats
        ]

    def _kept(self, row: Row) -> list[Passage]:
        words, (tokens, labels, (exchange, *_)) = self._words, row
        first = next((place for place, label in enumerate(labels) if label != IGNORED_LABEL), None)
        if first is None and exchange.template is None:
            return [Passage(tokens, self._length, temperature=_NEAR_TEMPERATURE)]
        if first is None:
            (_, usual), (_, direct) = words.template.usual, words.template.direct
            if direct.startswith(usual) and words.decode(tokens).endswith(usual):
                tokens = tokens + words.encode(direct.removeprefix(usual))
            return [
                Passage(
                    tokens, self._length, words.ends, temperature=_NEAR_TEMPERATURE, answer_start=len(tokens)
                )
            ]
        start, context = words.answer_start(tokens), words.context or len(tokens)
        if start is None and first <= len(words.start):
            step = min(_MOST_KEPT_TOKENS, context)
            pieces = (slice(at, at + step) for at in range(0, len(tokens), step)[:_MOST_KEPT_PIECES])
            return [Passage(tokens[piece], 0, labels=labels[piece]) for piece in pieces]
        if (first := max(first, start or 0)) >= context and first < len(tokens):
            raise LayerkeepError(
                f"A prompt to keep has {first} tokens, and the model takes {context}. Shorten or remove it."
            )
        stop = min(first + _MOST_KEPT_TOKENS, context)
        passage = Passage(tokens[:stop], 0, labels=labels[:stop], answer_start=start)
        passage.leave_free(0, first)
        return [passage]

    def prompted(self, prompts: Sequence[Prompt], count: int) -> list[Passage]:
        return [self._prompted(prompts[place % len(prompts)]) for place in range(count)]

    def cut(self, texts: Sequence[str]) -> list[Passage]:
        """Finished passages of at most `length` tokens."""
        passages, start = [], self._words.start
        step = min(self._length, self._words.context or self._length) - len(start)
        for text in texts:
            if not isinstance(text, str):
                raise LayerkeepError(f"texts= holds a {type(text).__name__}. Give strings.")
            tokens = self._words.encode(text)
            pieces = (start + tokens[first : first + step] for first in range(0, len(tokens), step))
            passages += [Passage(piece, 0, labels=list(piece)) for piece in pieces if len(piece) > 1]
        return passages

    def fit(self, passages: Sequence[Passage]) -> None:
        """A finished passage may keep running beside the others, so the longest opening counts for all."""
        passages, context = [passage for passage in passages if not passage.is_finished], self._words.context
        longest = max(len(passage.tokens) for passage in passages)
        for passage in passages if context else ():
            if (room := context - longest - len(passage.handover)) < 1:
                raise LayerkeepError(
                    f"An opening of {longest} tokens leaves no room to write, since the model takes "
                    f"{context}. Shorten the longest prompt, or pass chat=False."
                )
            passage.shorten_to(room)

    def _opening(self, prompt: str, most: int) -> str:
        """It stops before a word that takes several tokens. That is often a name, which only the task has."""
        first, *others = prompt.split(maxsplit=most + 1)[: most + 1] or [""]
        tokens = self._words.encode(first)
        if len(tokens) != 1 or tokens[0] in self._words.special:
            return self._words.tokenizer.decode(tokens[:1], skip_special_tokens=True).strip("\ufffd")  # type: ignore[no-any-return]
        for word in others[:-1]:
            if len(longer := self._words.encode(f"{first} {word}")) > len(tokens) + 1:
                break
            first, tokens = f"{first} {word}", longer
        return first

    def _question(self, template: Template, opening: str, start: Sequence[int] = ()) -> Passage:
        words = self._words
        tokens = [*start, *words.encode(template.context + opening)] or [words.padding]
        if not (handover := words.encode(template.handover)):
            return Passage(tokens, self._length, temperature=_NEAR_TEMPERATURE)
        ends, room = words.turn_ends(handover), self._answer_room
        return Passage(tokens, self._length, ends, handover, room, words.sentence_ends, _NEAR_TEMPERATURE)

    def _conversation(self) -> Passage:
        words, length = self._words, self._length
        tokens, handover = map(words.encode, words.template.usual)
        answer_room = max(1, length - round(_USER_SHARE * length))
        return Passage(tokens or [words.padding], length, words.turn_ends(handover), handover, answer_room)

    def _prompted(self, prompt: Prompt) -> Passage:
        words = self._words
        if isinstance(prompt, str) and not words.chats:
            return Passage(
                words.start + words.encode(prompt) or [words.padding], self._length, is_private=True
            )
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        is_chat = isinstance(messages, Sequence) and all(isinstance(part, Mapping) for part in messages)
        if not (is_chat and messages and words.has_template):
            raise LayerkeepError(
                f"The prompt {prompt!r:.60} is not a text. Give texts, or for a model with a chat template, "
                "lists of messages with a role and a content."
            )
        tokens = words.encode(words.template.rendered(messages))
        return Passage(tokens, self._length, words.ends, answer_start=len(tokens), is_private=True)

    def _drawn(self, choices: int, *counters: int) -> int:
        return int(noise.uniform(self._seed, *counters).item() * choices)


def _shared_template(exchanges: Sequence[Exchange]) -> Template:
    """The whole words with which all plain prompts open and, before an answer, close: "Q: " and "\\nA:"."""
    prompts = sorted({exchange.prompt for exchange in exchanges})
    if len(prompts) < 2:
        return Template("", "")
    context, ending = shared_start(prompts), shared_end(prompts)
    context = context[: max(map(context.rfind, " \n")) + 1]
    spaces = [place for place, character in enumerate(ending) if character.isspace()]
    has_answers = all(exchange.answer for exchange in exchanges)
    return Template(context, ending[spaces[0] :] if spaces and has_answers else "")


def free_what_is_taught(passages: Sequence[Passage], rows: Sequence[Row]) -> None:
    """While a passage reads as a new row does, the new row decides what comes next."""
    by_first: dict[int, list[list[int]]] = {}
    for row in rows:
        by_first.setdefault(row.tokens[0], []).append(row.tokens)
    for passage in passages:
        alike = by_first.get(passage.tokens[0], ())
        shared = max((len(shared_start([passage.tokens, tokens])) for tokens in alike), default=0)
        passage.leave_free(0, shared + 1)
