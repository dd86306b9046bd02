"""A tokenizer's conventions, checked against the model."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from layerkeep.system.errors import LayerkeepError
from layerkeep.writing.chat_template import ChatTemplate, Exchange, shared_start

_TOKENS_BEFORE = 4  # that can bear on how a text is split


class Vocabulary:
    def __init__(self, tokenizer: Any, model: Any, chat: bool | None) -> None:
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        if not hasattr(self.tokenizer, "all_special_ids"):
            raise LayerkeepError(
                f"The tokenizer is a {type(tokenizer).__name__}. Give the model's own, from AutoTokenizer."
            )
        self.tokenizer = _with_template(self.tokenizer, getattr(tokenizer, "chat_template", None))
        self.has_template = bool(self.tokenizer.chat_template)
        if chat and not self.has_template:
            raise LayerkeepError(
                "chat=True needs a chat template, and this tokenizer has none. Leave it out."
            )
        self.chats, self.writes_plain_text = self.has_template and chat is not False, not chat
        self.size: int = model.get_input_embeddings().weight.shape[0]
        self.context: int = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
        stops = model.generation_config.eos_token_id
        stops = [*(stops if isinstance(stops, list) else [stops]), self.tokenizer.eos_token_id]
        self.ends = frozenset(token for token in stops if token is not None)
        self.padding = min(self.ends & set(range(self.size)), default=0)

    @cached_property
    def start(self) -> list[int]:
        """The token that the tokenizer puts before every text, if it has one."""
        return [
            token for token in self.tokenizer("a")["input_ids"][:1] if token == self.tokenizer.bos_token_id
        ]

    @cached_property
    def special(self) -> frozenset[int]:
        added = self.tokenizer.added_tokens_decoder.items()
        return frozenset([*self.tokenizer.all_special_ids, *(token for token, each in added if each.special)])

    @cached_property
    def sentence_ends(self) -> frozenset[int]:
        spellings = self.tokenizer.get_vocab().items()
        ends = (token for spelling, token in spellings if spelling.endswith((".", "?", "。", "？")))
        return frozenset(token for token in ends if token < self.size)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, [self.decode([token]) for token in self.ends])

    def turn_ends(self, handover: Sequence[int]) -> frozenset[int]:
        """A template may close the user's turn with a token that ends no generation, and after a space."""
        first = [token for token in handover if self.decode([token]).strip()][:1]
        return self.ends | self.special.intersection(first)

    def exchanges(self, tokens: Sequence[int], unscored: int) -> list[Exchange]:
        """Read a row back, whatever tokenized it. In plain text, the `unscored` tokens are the prompt."""
        if self.has_template and (found := self.template.exchanges(self.decode(tokens))):
            return found
        parts = (tokens[:unscored], tokens[unscored:]) if unscored > len(self.start) else (tokens, [])
        prompt, answer = (self.tokenizer.decode(part, skip_special_tokens=True) for part in parts)
        return [Exchange(prompt, answer, tokens[-1] in self.ends)]

    def encode(self, text: str) -> list[int]:
        return self.checked(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def checked(self, tokens: list[int]) -> list[int]:
        if max(tokens, default=0) >= self.size:
            raise LayerkeepError(
                f"The tokenizer gives the token {max(tokens)}, and the model knows only {self.size}. "
                "Give the model's own tokenizer."
            )
        return tokens

    def continuation(self, before: Sequence[int], text: str) -> list[int]:
        """The tokens of `text` where it follows `before`. On its own, it might gain a space."""
        start = self.decode(before[-_TOKENS_BEFORE:])
        alone, together = self.encode(start), self.encode(start + text)
        return together[len(alone) :] if together[: len(alone)] == alone != together else self.encode(text)

    def spelling(self, before: Sequence[int], token: int) -> str:
        """With the space that `token` has after `before`."""
        start = list(before[-_TOKENS_BEFORE:])
        return self.decode([*start, token]).removeprefix(self.decode(start))

    def answer_start(self, tokens: list[int]) -> int | None:
        """Of a conversation's first answer."""
        text = self.template.before_answer(self.decode(tokens)) if self.has_template else None
        return None if text is None else len(shared_start([self.encode(text), tokens]))


def _with_template(tokenizer: Any, of_processor: str | None) -> Any:
    """The template of a model that also reads images may take only a list of parts for a turn."""
    if not isinstance(template := tokenizer.chat_template or of_processor, str):
        return tokenizer
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = template
    with suppress(Exception):  # whatever the template raises
        if "?!" in tokenizer.apply_chat_template([{"role": "user", "content": "?!"}], tokenize=False):
            return tokenizer
    as_parts = (
        "{% set turns = namespace(all=[]) %}{% for turn in messages %}{% set turns.all = turns.all + ["
        "dict(turn, content=[{'type': 'text', 'text': turn.content}]) if turn.content is string else turn"
        "] %}{% endfor %}{% set messages = turns.all %}"
    )
    tokenizer.chat_template = as_parts + template
    return tokenizer
