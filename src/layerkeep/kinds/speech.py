"""Speech recognisers: those that decode, as Whisper does, and those that label frames under CTC."""

import random
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from layerkeep.calling.batches import Batch, batch_size
from layerkeep.calling.objective import Objective
from layerkeep.kinds.decoding import answered, dictated, first_token, writing
from layerkeep.kinds.general_texts import GeneralTexts
from layerkeep.kinds.kind import Kind, stock_model
from layerkeep.kinds.seq2seq import ANSWER_LENGTH, Seq2Seq, without_answer
from layerkeep.kinds.stand_ins import divided, some_of
from layerkeep.system.errors import warn
from layerkeep.system.progress import tracked

_WAYS = {"timed": 3, "translated": 1, "foreign": 1, "backwards": 3}


class Transcriber(Seq2Seq):
    name = "speech recogniser"
    endings: ClassVar[tuple[str, ...]] = (
        "ForSpeechToText",
        "SpeechEncoderDecoderModel",
        "Speech2TextForConditionalGeneration",
    )
    content = "audio"
    input_columns = ()
    needs_data = True

    def auto_class(self, content: str) -> str:
        return "AutoModelForSpeechSeq2Seq"

    def encoded(
        self, processor: Any, inputs: list[Any], texts: list[str] | None, longest: int | None
    ) -> Batch:
        return _features(processor, inputs, padding=True)

    def stand_in(
        self, model: nn.Module, tokenizer: Any, samples: int, seed: int, new: Iterable[Batch] | None = None
    ) -> Iterable[Batch]:
        """The model's own transcripts of the new audio."""
        audio = None if new is None else map(without_answer, new)
        return Kind.stand_in(self, model, tokenizer, samples, seed, audio)


class Whisper(Transcriber):
    endings = ("WhisperForConditionalGeneration",)

    def encoded(
        self, processor: Any, inputs: list[Any], texts: list[str] | None, longest: int | None
    ) -> Batch:
        return _features(processor, inputs, padding="max_length")

    def _start(self, model: nn.Module, batch: Batch) -> Tensor | None:
        """For a transcript without timestamps, in the language that the model hears."""
        return self._prompts(model, batch, ["plain"] * batch_size(batch))

    def stand_in(
        self, model: nn.Module, tokenizer: Any, samples: int, seed: int, new: Iterable[Batch] | None = None
    ) -> Iterable[Batch]:
        """The new audio under the prompts that the new task most likely does not teach, and backwards.

        Backwards it is the same voices saying something else. On half of the audio the decoder follows
        ordinary sentences in place of its own transcript, since a new task's may hold few words.
        """
        if new is None:
            return super().stand_in(model, tokenizer, samples, seed)
        tokenizer, lots, batches = getattr(tokenizer, "tokenizer", tokenizer), random.Random(seed), []
        texts = GeneralTexts(tokenizer, seed) if hasattr(tokenizer, "get_vocab") else None
        if texts is None:
            warn("Without the model's tokenizer, ordinary words are held less well. Pass tokenizer=.")
        with writing(model, seed):
            audio = some_of(map(without_answer, new), samples, seed)
            for place, batch in enumerate(tracked(audio, "Transcribing the new audio")):
                ways = lots.choices(list(_WAYS), list(_WAYS.values()), k=batch_size(batch))
                sounds = zip(batch["input_features"], ways, strict=True)
                batch["input_features"] = torch.stack(
                    [_backwards(each) if way == "backwards" else each for each, way in sounds]
                )
                start = self._prompts(model, batch, ways)
                if texts and place % 2:
                    lines = tokenizer([f" {texts.sentence()}" for _ in ways], add_special_tokens=False)
                    batches.append(dictated(model, batch, lines["input_ids"], start))
                else:
                    batches.append(answered(model, batch, ANSWER_LENGTH, start))
        return divided(batches, seed, has_near=True)

    def _prompts(self, model: nn.Module, batch: Batch, ways: Sequence[str]) -> Tensor | None:
        whole = stock_model(model)
        settings = whole.generation_config
        if (untimed := getattr(settings, "no_timestamps_token_id", None)) is None:
            return None
        rows = [[first_token(whole), untimed + (way == "timed")] for way in ways]
        if getattr(settings, "is_multilingual", False):
            languages = sorted(settings.lang_to_id.values())
            heard = whole.detect_language(batch["input_features"].to(whole.device, whole.dtype)).tolist()
            for row, way, language in zip(rows, ways, heard, strict=True):
                other = languages[int(torch.rand(()) ** 2 * len(languages))]
                task = settings.task_to_id["translate" if way == "translated" else "transcribe"]
                row[1:1] = [other if way == "foreign" else language, task]
        return torch.tensor(rows)


class CTC(Kind):
    name = "speech recogniser with CTC"
    endings = ("ForCTC",)
    content = "audio"
    likelihood = "masked-lm"
    writes_text = True
    reads_labels = False

    def auto_class(self, content: str) -> str:
        return "AutoModelForCTC"

    def encoded(
        self, processor: Any, inputs: list[Any], texts: list[str] | None, longest: int | None
    ) -> Batch:
        return _features(processor, inputs, padding=True)

    def at_positions(self, by_position: Tensor, outputs: Tensor) -> Tensor:
        """From a mask over the audio to one over the frames."""
        if by_position.ndim != 2 or outputs.ndim != 3:
            return by_position
        lengths, padded = by_position.sum(1, keepdim=True), by_position.shape[1]
        layers = zip(
            *(getattr(self.config, f"conv_{part}", ()) for part in ("kernel", "stride")), strict=True
        )
        for kernel, stride in layers:
            lengths, padded = (lengths - kernel) // stride + 1, (padded - kernel) // stride + 1
        frames = outputs.shape[1]
        return torch.arange(frames, device=lengths.device) < lengths * frames // padded

    def whole_answer(
        self, objective: Objective, sample: Batch, tokenizer: Any, classes: Sequence[str] | None
    ) -> str | None:
        frames = objective.predict(sample).scored.rows.argmax(1).tolist()
        if tokenizer is not None:
            return repr(getattr(tokenizer, "tokenizer", tokenizer).decode(frames))
        return " ".join(str(token) for token, _ in groupby(frames) if token != self.config.pad_token_id)


def _backwards(features: Tensor) -> Tensor:
    """The padding, whose frames are all alike, stays at the end."""
    end = max((features != features[:, -1:]).any(0).nonzero().flatten().tolist(), default=0) + 1
    return torch.cat([features[:, :end].flip(1), features[:, end:]], 1)


def _features(processor: Any, sounds: list[Any], padding: bool | str) -> Mapping[str, Any]:
    extractor = getattr(processor, "feature_extractor", processor)
    waves = [sound.at_rate(extractor.sampling_rate) for sound in sounds]
    return dict(extractor(waves, sampling_rate=extractor.sampling_rate, padding=padding, return_tensors="pt"))
