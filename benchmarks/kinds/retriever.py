"""all-MiniLM-L6-v2 learns the intents of Banking77, and should keep STS-B and Cranfield."""

import csv
import gzip
import random
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import sentence_transformers as st
from job import percent, rows_of, share
from scipy.stats import spearmanr
from sklearn.metrics import ndcg_score

NAME = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, BATCH = 1000, 8
MOST_WORDS = 10  # of a question that is trained on
KNOWN, ASKED = 3, 5  # questions of each intent
PAIRS = 300


class Retriever:
    def __init__(self, data: Path) -> None:
        self.data, by_intent = data, self._by_intent(data / "banking77/train.csv.gz")
        self.known = {intent: own[:KNOWN] for intent, own in by_intent.items()}
        self.asked = {
            "validation": {intent: own[KNOWN : KNOWN + ASKED] for intent, own in by_intent.items()},
            "test": {
                intent: own[:ASKED] for intent, own in self._by_intent(data / "banking77/test.csv.gz").items()
            },
        }
        short = (
            [text for text in own[KNOWN + ASKED :] if len(text.split()) <= MOST_WORDS]
            for own in by_intent.values()
        )
        self.taught = [own for own in short if len(own) > 1]

    def model(self) -> Any:
        return st.SentenceTransformer(NAME, device="cpu")

    def trainer(self, model: Any, arguments: dict[str, Any], callbacks: list[Any]) -> Any:
        lots = random.Random(arguments["seed"])
        pairs = [lots.sample(lots.choice(self.taught), 2) for _ in range(STEPS * BATCH)]
        return st.SentenceTransformerTrainer(
            model,
            st.SentenceTransformerTrainingArguments(
                max_steps=STEPS, per_device_train_batch_size=BATCH, bf16=True, **arguments
            ),
            train_dataset=datasets.Dataset.from_list(
                [{"anchor": one, "positive": other} for one, other in pairs]
            ),
            loss=st.sentence_transformer.losses.MultipleNegativesRankingLoss(model),
            callbacks=callbacks,
        )

    def scores(self, model: Any, split: str) -> tuple[dict[str, float], list[str]]:
        def vectors(texts: list[str]) -> np.ndarray:
            return model.encode(texts, normalize_embeddings=True, show_progress_bar=False)

        known, asked = (
            [(text, intent) for intent, own in each.items() for text in own]
            for each in (self.known, self.asked[split])
        )
        nearest = (vectors([text for text, _ in asked]) @ vectors([text for text, _ in known]).T).argmax(1)
        pairs = rows_of(self.data / f"retrieval/stsb/{'test' if split == 'test' else 'valid'}.jsonl.gz")
        pairs = random.Random(0).sample(pairs, PAIRS)
        first, second = (vectors([pair[key] for pair in pairs]) for key in ("sentence1", "sentence2"))
        queries = share(rows_of(self.data / "retrieval/cranfield/queries.jsonl.gz"), split, 112)
        wanted = {number for query in queries for number in query["relevant"]}
        documents = [
            row
            for row in rows_of(self.data / "retrieval/cranfield/documents.jsonl.gz")
            if row["id"] in wanted
        ]
        relevant = [[row["id"] in query["relevant"] for row in documents] for query in queries]
        found = (
            vectors([query["query"] for query in queries]) @ vectors([row["title"] for row in documents]).T
        )
        return {
            "Banking77": percent(
                [known[at][1] == intent for at, (_, intent) in zip(nearest, asked, strict=True)]
            ),
            "STS-B": 100 * spearmanr((first * second).sum(1), [pair["score"] for pair in pairs]).statistic,
            "Cranfield": 100 * ndcg_score(relevant, found, k=10),
        }, [
            f"{query['query']!r} -> {documents[row.argmax()]['title']!r}"
            for query, row in zip(queries, found, strict=True)
        ]

    @staticmethod
    def _by_intent(path: Path) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        with gzip.open(path, "rt", encoding="utf-8") as file:
            for row in csv.DictReader(file):
                found.setdefault(row["label"], []).append(row["text"])
        return found
