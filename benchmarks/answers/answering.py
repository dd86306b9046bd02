"""Greedy answers, with the chat template's opening computed once and finished answers dropped."""

from typing import Any

import torch
from questions import Question, unwrapped
from torch import nn

from layerkeep.writing.chat_template import shared_start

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


@torch.no_grad()
def _greedy(model: Any, tokenizer: Any, askers: list[list[Question]]) -> list[str]:
    """Each prompt has one answer, which goes on until all the questions that share it are settled."""
    rows = [prompt_tokens(tokenizer, first.prompt, first.is_chat) for first, *_ in askers]
    shared = max(0, len(shared_start(rows)) - 1)
    cache = None
    if shared:
        cache = model(input_ids=torch.tensor([rows[0][:shared]]), use_cache=True).past_key_values
        cache.batch_repeat_interleave(len(rows))
    width = max(map(len, rows))
    tokens = torch.tensor([[0] * (width - len(row)) + row[shared:] for row in rows])
    mask = torch.tensor([[1] * shared + [0] * (width - len(row)) + [1] * (len(row) - shared) for row in rows])
    written: list[list[int]] = [[] for _ in rows]
    running = list(range(len(rows)))
    while running:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        outputs = model(tokens, mask, positions, cache, use_cache=True, logits_to_keep=1)
        cache, tokens = outputs.past_key_values, outputs.logits.argmax(-1)
        going = []
        for place, (row, token) in enumerate(zip(running, tokens[:, 0].tolist(), strict=True)):
            if token != tokenizer.eos_token_id:
                written[row].append(token)
                if not all(_is_settled(each, written[row], tokenizer) for each in askers[row]):
                    going.append(place)
        if len(going) < len(running):
            cache.batch_select_indices(torch.tensor(going, dtype=torch.long))
        running = [running[place] for place in going]
        tokens, mask = tokens[going], nn.functional.pad(mask[going], (0, 1), value=1)
    return [tokenizer.decode(row).strip() for row in written]


def _is_settled(question: Question, tokens: list[int], tokenizer: Any) -> bool:
    # Two more tokens show whether a number such as 12 goes on to become 120.
    return len(tokens) >= question.most_tokens or (
        not question.needs_ending
        and all(is_right(question, tokenizer.decode(part)) for part in (tokens[:-2], tokens))
    )
