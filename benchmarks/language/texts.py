"""The new task's rows and the old text, as tokens. The evaluation sets are the same for every seed.

The folder holds gzipped JSON Lines files, with their rows shuffled:

    e2e/{train,test}.jsonl.gz, gsm8k/{train,test}.jsonl.gz, lambada/test.jsonl.gz    prompt, completion
    wikitext2/{valid,test}.jsonl.gz                                                  text
"""

import gzip
import itertools
import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from settings import Setting
from transformers import PreTrainedTokenizerBase

UNSCORED = -100

Batch = dict[str, torch.Tensor]


class Row(NamedTuple):
    prompt: tuple[int, ...]
    completion: tuple[int, ...]  # the scored tokens

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.prompt + self.completion


def collate(rows: list[Row]) -> Batch:
    """Pad on the left, so that the scored tokens lie in the last columns."""
    width = max(len(row.tokens) for row in rows)

    def padded(sequences: Iterable[tuple[int, ...]], fill: int) -> torch.Tensor:
        return torch.tensor([(fill,) * (width - len(sequence)) + sequence for sequence in sequences])

    mask = padded(((1,) * len(row.tokens) for row in rows), 0)
    return {
        "input_ids": padded((row.tokens for row in rows), 0),
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
        "labels": padded((row.completion for row in rows), UNSCORED),
    }


class Texts:
    def __init__(self, folder: Path, setting: Setting, tokenizer: PreTrainedTokenizerBase) -> None:
        self.folder, self.setting, self.tokenizer = folder, setting, tokenizer
        rows = list(self._task_rows("train"))
        validation = _with_distinct_prompts(rows, setting.validation_rows)
        test = _with_distinct_prompts(self._task_rows("test"), setting.test_rows)
        held_out = {row.prompt for row in validation + test}
        self.train = [row for row in rows if row.prompt not in held_out]
        self.new = {"validation": validation, "test": test}
        self.old = {
            "validation": self._passages("wikitext2/valid", setting.old_validation_passages),
            "wikitext": self._passages("wikitext2/test", setting.old_test_passages),
            "lambada": self._passages("lambada/test", setting.old_test_passages),
        }

    def batches(self, seed: int, steps: int, size: int) -> list[Batch]:
        rows = random.Random(seed).sample(self.train, steps * size)
        return [collate(rows[start : start + size]) for start in range(0, len(rows), size)]

    def _read(self, name: str) -> list[dict]:
        with gzip.open(self.folder / f"{name}.jsonl.gz", "rt", encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _task_rows(self, split: str) -> Iterator[Row]:
        for fields in self._read(f"{self.setting.task}/{split}"):
            prompt, completion = fields["prompt"] + "\n", fields["completion"]
            row = Row(tuple(self._encode(prompt)), (*self._encode(completion), self.tokenizer.eos_token_id))
            if len(row.tokens) <= self.setting.max_tokens:
                yield row

    def _passages(self, name: str, count: int) -> list[Row]:
        length = self.setting.old_tokens
        texts = (row.get("text") or row["prompt"] + row["completion"] for row in self._read(name))
        long_enough = (tuple(tokens) for tokens in map(self._encode, texts) if len(tokens) >= length)
        return [Row(tokens[:1], tokens[1:length]) for tokens in itertools.islice(long_enough, count)]


def _with_distinct_prompts(rows: Iterable[Row], count: int) -> list[Row]:
    by_prompt = {}
    for row in rows:
        by_prompt.setdefault(row.prompt, row)
        if len(by_prompt) == count:
            return list(by_prompt.values())
    raise ValueError(f"The task has only {len(by_prompt)} prompts that are short enough; {count} are needed.")
