"""A chat template's marks, found by rendering it, and conversations read back by them."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

_ASKED, _ANSWERED = "LAYERKEEPUSERTURN", "LAYERKEEPANSWER"
_THOUGHTS = r"<think>.*?(?:</think>|\Z)"

_Run = TypeVar("_Run", str, list[int])


def shared_start(runs: Sequence[_Run]) -> _Run:
    """The characters or tokens with which all of them begin."""
    return os.path.commonprefix(runs)  # type: ignore[return-value]  # noqa: RUF071


def shared_end(texts: Sequence[str]) -> str:
    return shared_start([text[::-1] for text in texts])[::-1]


class Template(NamedTuple):
    """The text around a prompt."""

    context: str
    handover: str


class Exchange(NamedTuple):
    """A prompt and its answer. Plain text is a prompt alone."""

    prompt: str
    answer: str = ""
    has_ended: bool = False
    template: Template | None = None
    """Of a conversation. Its context holds the row's own system prompt."""


class ChatTemplate:
    """Trainers keep only tokens, so a row's turns are found in its decoded text."""

    def __init__(self, tokenizer: Any, ends: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        asked, answered = {"role": "user", "content": _ASKED}, {"role": "assistant", "content": _ANSWERED}
        context, _, asking = self.rendered([asked]).partition(_ASKED)
        answering, _, ending = (
            self.rendered([asked, answered], False).partition(_ASKED)[2].partition(_ANSWERED)
        )
        to_prompt = self.rendered([asked, answered, asked]).partition(_ANSWERED)[2].partition(_ASKED)[0]
        shared = shared_start([asking, answering])
        if asking.rstrip().endswith("<think>") and "</think>" not in answering:
            answering = f"{asking}\n</think>\n\n"
        self.usual = Template(context, asking)
        self.direct = Template(context, max(asking, answering.rstrip(" "), key=len))
        """After it a model that thinks first gives its answer at once."""

        opening = shared_end([to_prompt.strip().removeprefix(ending.strip()) or context, context.strip()])
        handover, scaffold = shared.partition("<think>")[0], self.direct.handover[len(shared) :]
        stops = [f"(?={_spaced(to_prompt)})"] * bool(to_prompt.strip())
        stops += [_spaced(each) for each in (ending, *ends) if each.strip()]
        self._exchange = re.compile(
            rf"{_spaced(opening)}\s*(?P<prompt>.*?)\s*{_spaced(handover)}\s*(?:{_THOUGHTS}|{_spaced(scaffold)})?"
            rf"\s*(?P<answer>.*?)(?:(?P<end>{'|'.join(stops) or '(?!)'})|\Z)",
            re.DOTALL,
        )

    def rendered(self, messages: Sequence[Mapping[str, Any]], is_open: bool = True) -> str:
        return str(
            self._tokenizer.apply_chat_template(messages, add_generation_prompt=is_open, tokenize=False)
        )

    def exchanges(self, text: str) -> list[Exchange]:
        """Those of later turns, and of conversations that were packed after it, get the first's context."""
        found = list(self._exchange.finditer(text))
        template = found and Template(text[: found[0].start("prompt")], self.direct.handover)
        return [
            Exchange(each["prompt"], each["answer"].strip(), each["end"] is not None, template or None)
            for each in found
        ]

    def before_answer(self, text: str) -> str | None:
        found = self._exchange.search(text)
        return text[: found.start("answer")] if found else None


def _spaced(text: str) -> str:
    """Decoding may change the spaces among the marks."""
    return r"\s*".join(map(re.escape, "".join(text.split())))
