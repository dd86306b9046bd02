"""whisper-tiny learns AN4's capitals and spelled letters, and should keep ordinary speech and timestamps."""

import hashlib
import re
import subprocess
from functools import cache
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
import torch
import transformers
from job import RUNS, percent, rows_of
from pyarrow import parquet
from transformers.modeling_outputs import BaseModelOutput

from layerkeep.data.readers.sounds import Sound

NAME = "openai/whisper-tiny"
STEPS, BATCH = 40, 4
TAUGHT, NEW, OLD = 80, 24, 24  # recordings
VOICES, RATE = ("slt", "rms", "awb"), 16_000
SLACK = 1.0  # in seconds, for the last timestamp


class Speech:
    def __init__(self, data: Path) -> None:
        self.data = data
        self.processor = transformers.AutoProcessor.from_pretrained(NAME, language="en", task="transcribe")

    def model(self) -> Any:
        """Its encoder is frozen, and so runs only once on each recording."""
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(NAME)
        model.freeze_encoder()
        stock = model.model.encoder.forward

        def states(features: torch.Tensor) -> torch.Tensor:
            file = RUNS / "encoded" / f"{hashlib.sha256(features.numpy().tobytes()).hexdigest()}.npy"
            if not file.exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                np.save(file, stock(features[None]).last_hidden_state[0].detach().numpy())
            return torch.from_numpy(np.load(file))

        model.model.encoder.forward = lambda input_features, **_: BaseModelOutput(
            torch.stack([states(each) for each in input_features])
        )
        return model

    def trainer(self, model: Any, arguments: dict[str, Any], callbacks: list[Any]) -> Any:
        def collate(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
            labels = torch.nn.utils.rnn.pad_sequence([row["labels"] for row in rows], True, -100)
            return {"input_features": torch.stack([row["input_features"] for row in rows]), "labels": labels}

        rows = [
            {
                "input_features": features,
                "labels": torch.tensor(self.processor.tokenizer(f" {text}").input_ids[1:]),
            }
            for features, text in self._an4("train", 0, TAUGHT)
        ]
        return transformers.Seq2SeqTrainer(
            model,
            transformers.Seq2SeqTrainingArguments(
                max_steps=STEPS, per_device_train_batch_size=BATCH, **arguments
            ),
            train_dataset=rows,
            data_collator=collate,
            processing_class=self.processor,
            callbacks=callbacks,
        )

    def scores(self, model: Any, split: str) -> tuple[dict[str, float], list[str]]:
        tokenizer, shown = self.processor.tokenizer, []

        def transcripts(rows: list[Any], is_timed: bool) -> list[str]:
            tokens = model.generate(
                torch.stack([row[0] for row in rows]), language="en", task="transcribe", max_new_tokens=40,
                return_timestamps=is_timed, force_unique_generate_call=True,
            )  # fmt: skip
            found = [
                tokenizer.decode(row, skip_special_tokens=True, decode_with_timestamps=is_timed)
                for row in tokens
            ]
            shown.extend(f"{row[1:]!r} -> {own!r}" for row, own in zip(rows, found, strict=True))
            return found

        def word_errors(rows: list[Any], found: list[str]) -> float:
            return 100 * jiwer.wer(
                [tokenizer.normalize(row[1]) for row in rows], list(map(tokenizer.normalize, found))
            )

        def is_on_time(text: str, seconds: float) -> bool:
            marks = re.findall(r"<\|([\d.]+)\|>", text)
            return len(marks) > 1 and abs(float(marks[-1]) - seconds) <= SLACK

        new = self._an4("test", 0, NEW) if split == "test" else self._an4("train", TAUGHT, TAUGHT + NEW)
        old = self._ordinary(split)
        plain, timed = transcripts(old, False), transcripts(old, True)
        return {
            "AN4 errors": 100 * jiwer.wer([text for _, text in new], transcripts(new, False)),
            "ordinary errors": word_errors(old, plain),
            "timed errors": word_errors(old, [re.sub(r"<\|.*?\|>", " ", text) for text in timed]),
            "timestamps": percent([is_on_time(text, row[2]) for text, row in zip(timed, old, strict=True)]),
        }, shown

    def _features(self, wave: np.ndarray) -> torch.Tensor:
        return self.processor.feature_extractor(wave, sampling_rate=RATE, return_tensors="pt").input_features[
            0
        ]

    def _an4(self, file: str, start: int, stop: int) -> list[tuple[torch.Tensor, str]]:
        rows = parquet.read_table(self.data / f"an4/{file}.parquet").to_pylist()[start:stop]
        return [
            (self._features(Sound(row["audio"]["bytes"], file).at_rate(RATE)), row["text"]) for row in rows
        ]

    def _ordinary(self, split: str) -> list[tuple[torch.Tensor, str, float]]:
        """Captions of Multi30k as Flite reads them, each with its length in seconds."""
        rows = rows_of(self.data / f"language/multi30k/{'test' if split == 'test' else 'valid'}.jsonl.gz")[
            :OLD
        ]
        waves = [_spoken(row["en"], VOICES[at % len(VOICES)]) for at, row in enumerate(rows)]
        return [
            (self._features(wave), row["en"], len(wave) / RATE) for wave, row in zip(waves, rows, strict=True)
        ]


@cache
def _spoken(text: str, voice: str) -> np.ndarray:
    file = RUNS / "spoken" / f"{hashlib.sha256(f'{voice} {text}'.encode()).hexdigest()}.wav"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["flite", "-voice", voice, "-t", text, "-o", file], check=True)
    return Sound(file, text).at_rate(RATE)
