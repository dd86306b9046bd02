"""Greedy answers, each of which stops as soon as it is settled."""

from typing import Any

from questions import Question, unwrapped
from torch import Tensor, nn

from layerkeep.writing.decoding import decode

BATCH = 96


def prompt_tokens(tokenizer: Any, prompt: str, is_chat: bool = True) -> list[int]:
    if is_chat:
        turns = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    return tokenizer(prompt, add_special_tokens=False)["input_ids"]


def is_right(question: Question, answer: str) -> bool:
    return question.is_right(answer if question.group == "style" else unwrapped(answer))


def answers_to(model: nn.Module, tokenizer: Any, questions: list[Question]) -> list[str]:
    asked: dict[tuple[bool, str], list[Question]] = {}
    for question in sorted(questions, key=lambda question: len(question.prompt)):
        asked.setdefault((question.is_chat, question.prompt), []).append(question)
    found: dict[tuple[bool, str], str] = {}
    for kind in {(is_chat, len(prompt) // 70) for is_chat, prompt in asked}:
        keys = [key for key in asked if (key[0], len(key[1]) // 70) == kind]
        for start in range(0, len(keys), BATCH):
            batch = keys[start : start + BATCH]
            found |= zip(batch, _greedy(model, tokenizer, [asked[key] for key in batch]), strict=True)
    return [found[question.is_chat, question.prompt] for question in questions]


def _greedy(model: Any, tokenizer: Any, askers: list[list[Question]]) -> list[str]:
    """Each prompt has one answer, which goes on until all the questions that share it are settled."""
    rows = [prompt_tokens(tokenizer, first.prompt, first.is_chat) for first, *_ in askers]
    written: list[list[int]] = [[] for _ in rows]

    def following(row: int, token: int) -> int | None:
        if token == tokenizer.eos_token_id:
            return None
        written[row].append(token)
        return None if all(_is_settled(each, written[row], tokenizer) for each in askers[row]) else token

    def choose(running: list[int], logits: Tensor) -> list[int | None]:
        return list(map(following, running, logits.argmax(-1).tolist()))

    decode(model, rows, choose, 0, max(each.most_tokens for asked in askers for each in asked))
    return [tokenizer.decode(row).strip() for row in written]


def _is_settled(question: Question, tokens: list[int], tokenizer: Any) -> bool:
    # Two more tokens show whether a number such as 12 goes on to become 120.
    return len(tokens) >= question.most_tokens or (
        not question.needs_ending
        and all(is_right(question, tokenizer.decode(part)) for part in (tokens[:-2], tokens))
    )
