"""flan-t5-small learns to describe restaurants (E2E), and should keep translation and three other tasks."""

import csv
import gzip
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from job import percent, rows_of, share
from sacrebleu import corpus_chrf

NAME = "google/flan-t5-small"
BATCH = 4
NEW, OLD = 48, 64  # inputs for each score
TOPICS = ("World", "Sports", "Business", "Science/Tech")
FIRST_WORDS = 24


Answers = Callable[[list[str], int], list[str]]


class TextToText:
    steps = 60

    def __init__(self, data: Path) -> None:
        self.data, self.tokenizer = data, transformers.AutoTokenizer.from_pretrained(NAME)

    def model(self) -> Any:
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME)

    def trainer(self, model: Any, arguments: dict[str, Any], callbacks: list[Any]) -> Any:
        rows = rows_of(self.data / "language/e2e/train.jsonl.gz")
        return transformers.Seq2SeqTrainer(
            model,
            transformers.Seq2SeqTrainingArguments(
                max_steps=self.steps, per_device_train_batch_size=BATCH, **arguments
            ),
            train_dataset=list(map(self._example, rows)),
            data_collator=transformers.DataCollatorForSeq2Seq(self.tokenizer, model),
            processing_class=self.tokenizer,
            callbacks=callbacks,
        )

    def scores(self, model: Any, split: str) -> tuple[dict[str, float], list[str]]:
        shown: list[str] = []

        def answers(prompts: list[str], length: int) -> list[str]:
            batch = self.tokenizer(prompts, padding=True, return_tensors="pt")
            with torch.no_grad():
                found = self.tokenizer.batch_decode(
                    model.generate(**batch, max_new_tokens=length), skip_special_tokens=True
                )
            shown.extend(f"{prompt!r} -> {answer!r}" for prompt, answer in zip(prompts, found, strict=True))
            return found

        def exact(pairs: list[tuple[str, str]]) -> float:
            found = answers([prompt for prompt, _ in pairs], 8)
            return percent(
                [
                    own.strip(" .").lower() == right.lower()
                    for own, (_, right) in zip(found, pairs, strict=True)
                ]
            )

        pairs = rows_of(self.data / f"language/multi30k/{'test' if split == 'test' else 'valid'}.jsonl.gz")[
            :OLD
        ]
        translated = answers([f"Translate English to German: {pair['en']}" for pair in pairs], 32)
        return {
            "E2E": self._new_score(answers, split),
            "translation": corpus_chrf(translated, [[pair["de"] for pair in pairs]]).score,
            "topic": exact(self._topics(split)),
            "sentiment": exact(self._sentiments(split)),
            "reading": exact(self._readings(split)),
        }, shown

    def _example(self, row: dict[str, str]) -> Any:
        return self.tokenizer(row["prompt"], text_target=row["completion"])

    def _new_score(self, answers: Answers, split: str) -> float:
        references: dict[str, list[str]] = {}
        for row in rows_of(self.data / "language/e2e/test.jsonl.gz"):
            references.setdefault(row["prompt"], []).append(row["completion"])
        prompts = share([prompt for prompt, own in references.items() if len(own) >= 3], split, NEW)
        by_turn = [[references[prompt][turn] for prompt in prompts] for turn in range(3)]
        return corpus_chrf(answers(prompts, 48), by_turn).score

    def _labelled(self, name: str) -> list[tuple[str, int]]:
        with gzip.open(self.data / f"text5/{name}/test.csv.gz", "rt", encoding="utf-8") as file:
            return [
                (" ".join(row["text"].split()[:FIRST_WORDS]), int(row["label"]))
                for row in csv.DictReader(file)
            ]

    def _topics(self, split: str) -> list[tuple[str, str]]:
        asked = f"Which section is this news from? {', '.join(TOPICS)}"
        return [
            (f"{text}\n{asked}", TOPICS[label])
            for text, label in share(self._labelled("ag_news"), split, OLD)
        ]

    def _sentiments(self, split: str) -> list[tuple[str, str]]:
        rows = share([row for row in self._labelled("yelp") if row[1] in (0, 4)], split, OLD)
        asked = "Did the customer like it, yes or no?"
        return [(f"Review: {text}\n{asked}", "yes" if label else "no") for text, label in rows]

    def _readings(self, split: str) -> list[tuple[str, str]]:
        """Two facts, and a question on the first."""
        facts = share(rows_of(self.data / "language/known_facts/test.jsonl.gz"), split, OLD)
        told = [f"{fact['prompt'].strip()} {fact['answer'].strip()}." for fact in facts]
        return [
            (
                f"Context: {told[at]} {told[at - 1]}\nQuestion: {fact['prompt'].strip()} what?",
                fact["answer"].strip(),
            )
            for at, fact in enumerate(facts)
        ]


class Backwards(TextToText):
    """From a description to its table, since the base can describe a table already."""

    steps = 40

    def _example(self, row: dict[str, str]) -> Any:
        return self.tokenizer(f"Extract the table: {row['completion']}", text_target=row["prompt"])

    def _new_score(self, answers: Answers, split: str) -> float:
        """F1 over the pairs of attribute and value."""
        by_table = {row["prompt"]: row for row in rows_of(self.data / "language/e2e/test.jsonl.gz")}
        rows = share(list(by_table.values()), split, NEW)
        found = answers([f"Extract the table: {row['completion']}" for row in rows], 64)
        own, right = (
            {(at, pair) for at, text in enumerate(texts) for pair in re.findall(r"\w[\w ]*\[.*?\]", text)}
            for texts in (found, [row["prompt"] for row in rows])
        )
        return 200 * len(own & right) / (len(own) + len(right))
