"""A tokenizer's conventions and its chat template, checked against the model."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from layerkeep.system.errors import LayerkeepError

_ASKED, _ANSWERED = "LAYERKEEPUSERTURN", "LAYERKEEPANSWER"

_Run = TypeVar("_Run", str, list[int])


def shared_start(runs: Sequence[_Run]) -> _Run:
    """The characters or tokens with which all of them begin."""
    return os.path.commonprefix(runs)  # type: ignore[type-var, return-value]  # noqa: RUF071


class Template(NamedTuple):
    """The text around a prompt."""

    context: str
    handover: str


class Exchange(NamedTuple):
    """A row's first prompt and its answer. Plain text is a prompt alone."""

    prompt: str
    answer: str = ""
    has_ended: bool = False
    template: Template | None = None
    """Of a conversation. Its context holds the row's own system prompt."""


class Vocabulary:
    def __init__(self, tokenizer: Any, model: Any, chat: bool | None) -> None:
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        if not hasattr(self.tokenizer, "all_special_ids"):
            raise LayerkeepError(
                f"The tokenizer is a {type(tokenizer).__name__}. Give the model's own, from AutoTokenizer."
            )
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
        spellings = (each for each in self.tokenizer.get_vocab().items() if each[1] < self.size)
        return frozenset(token for spelling, token in spellings if spelling.endswith((".", "?", "。", "？")))

    @cached_property
    def template(self) -> Template:
        context, _, handover = self.templated([{"role": "user", "content": _ASKED}]).partition(_ASKED)
        return Template(context, handover)

    def turn_ends(self, handover: Sequence[int]) -> frozenset[int]:
        """A template may close the user's turn with a token that ends no generation, and after a space."""
        first = [token for token in handover if self.decode([token]).strip()][:1]
        return self.ends | self.special.intersection(first)

    def exchange(self, tokens: Sequence[int], unscored: int) -> Exchange:
        """Read a row back, whatever tokenized it. In plain text, the `unscored` tokens are the prompt."""
        if self.has_template and (found := self._conversation.search(text := self.decode(tokens))):
            template = Template(text[: found.start("prompt")], self.template.handover)
            return Exchange(found["prompt"], found["answer"].strip(), bool(found["end"]), template)
        parts = (tokens[:unscored], tokens[unscored:]) if unscored > len(self.start) else (tokens, [])
        prompt, answer = (self.tokenizer.decode(part, skip_special_tokens=True) for part in parts)
        return Exchange(prompt, answer, tokens[-1] in self.ends)

    def templated(self, messages: Sequence[Mapping[str, Any]], is_open: bool = True) -> str:
        return str(
            self.tokenizer.apply_chat_template(messages, add_generation_prompt=is_open, tokenize=False)
        )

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

    def answer_start(self, tokens: Sequence[int]) -> int | None:
        """Of a conversation's first answer."""
        if not self.has_template or not (found := self._conversation.search(text := self.decode(tokens))):
            return None
        return len(shared_start([self.encode(text[: found.start("answer")]), list(tokens)]))

    @cached_property
    def _conversation(self) -> re.Pattern[str]:
        """The template's marks are found by rendering it. Decoding may change the spaces among them."""
        asked, answered = {"role": "user", "content": _ASKED}, {"role": "assistant", "content": _ANSWERED}
        ending = self.templated([asked, answered], is_open=False).partition(_ANSWERED)[2]
        _, to_answer, to_prompt, _ = re.split(
            f"{_ASKED}|{_ANSWERED}", self.templated([asked, answered, asked]), maxsplit=3
        )
        opening = to_prompt.strip().removeprefix(ending.strip()) or self.template.context
        opening = shared_start([opening.strip()[::-1], self.template.context.strip()[::-1]])[::-1]
        handover = shared_start([to_answer, self.template.handover])
        ends = [ending, *(self.decode([token]) for token in self.ends)]
        end = "|".join(_spaced(each) for each in ends if each.strip()) or "(?!)"
        return re.compile(
            rf"{_spaced(opening)}\s*(?P<prompt>.*?)\s*{_spaced(handover)}\s*(?P<answer>.*?)(?:(?P<end>{end})|\Z)",
            re.DOTALL,
        )


def _spaced(text: str) -> str:
    return r"\s*".join(map(re.escape, "".join(text.split())))
