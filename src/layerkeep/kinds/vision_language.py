"""Language models that also read images."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layerkeep.calling.batches import Batch, batch_size, in_batches, to_device, uncut_shapes
from layerkeep.calling.prediction import IGNORED_LABEL
from layerkeep.calling.probes import Probes
from layerkeep.kinds.causal_lm import CausalLM
from layerkeep.kinds.decoding import sampling, until_the_end, writing
from layerkeep.kinds.kind import is_attended, stock_model
from layerkeep.kinds.stand_ins import Inputs, StandIns, as_stand_ins, digest, divided, some_of
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.progress import tracked
from layerkeep.writing.vocabulary import Vocabulary

_QUESTIONS = (
    "Describe the image.",
    "What is in this picture?",
    "Which colours do you see?",
    "How many objects are there?",
    "Is there any text in it? Read it.",
    "Where might this be?",
    "Write a caption for it.",
    "What is in the background?",
)
_IMAGE_SHARE = 1 / 2  # of the passages of text
_OPENING, _QUESTION, _ANSWER = 2, 8, 20  # in tokens
_TEMPERATURE = 0.7
_BY_TOKEN = ("token_type_ids", "mm_token_type_ids")
_OF_THE_TEXT = ("input_ids", "attention_mask", "labels", "position_ids")


@dataclass(frozen=True, repr=False)
class WithImages(Inputs):
    """Passages of `text`, and after them answers on images."""

    text: StandIns | None = None

    @classmethod
    def of(cls, text: StandIns, images: StandIns) -> "WithImages":
        written, held_out = [*text.written, *images.written], [*text.held_out, *images.held_out]
        return cls(written, held_out, True, digest([[text.key, images.key]]), text.own, text)

    def finish(self, probes: Probes, for_training: bool) -> Probes:
        assert self.text is not None
        passages = replace(probes, members=[each for each in probes.members if not has_images(each.batch)])
        finished = iter(self.text.finish(passages, for_training).members)
        members = [
            replace(each, is_private=True) if has_images(each.batch) else next(finished)
            for each in probes.members
        ]
        return replace(probes, members=members)


class VisionLanguage(CausalLM):
    name = "language model that reads images"
    endings = ("ForConditionalGeneration",)
    content = "image"
    text_columns = ("prompt", "question", "instruction", "text")

    @classmethod
    def owns(cls, architecture: str, config: Any) -> bool:
        return super().owns(architecture, config) and getattr(config, "vision_config", None) is not None

    def auto_class(self, content: str) -> str:
        return "AutoModelForImageTextToText"

    def encoded(
        self, processor: Any, inputs: list[Any], texts: list[str] | None, longest: int | None
    ) -> Batch:
        """Of one image, with a prompt that the model is to answer."""
        asked = texts[0] if texts else _QUESTIONS[0]
        prompt = f"{processor.image_token}{asked}"
        if processor.chat_template:
            turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": asked}]}
            prompt = processor.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
        has_start = prompt.startswith(processor.tokenizer.bos_token or "\0")
        batch = processor(images=inputs, text=[prompt], add_special_tokens=not has_start, return_tensors="pt")
        return {**batch, "labels": torch.full_like(batch["input_ids"], IGNORED_LABEL)}

    def is_incomplete(self, batch: Batch) -> bool:
        return has_images(batch) and "labels" in batch and not (batch["labels"] >= 0).any()

    def completed(self, model: nn.Module, batch: Batch) -> Batch:
        return self._continued(model, batch, _ANSWER, heat=0.0)

    def targets(self, batch: Mapping[str, Any]) -> Any:
        """An image's own tokens are not predicted."""
        tokens = super().targets(batch)
        return None if tokens is None else tokens.masked_fill(self._is_image(tokens), IGNORED_LABEL)

    def stand_in(
        self, model: nn.Module, tokenizer: Any, samples: int, seed: int, new: Iterable[Batch] | None = None
    ) -> Iterable[Batch]:
        batches = None if new is None else some_of(map(self._checked, new), samples, seed)
        if not batches or not any(map(has_images, batches)):
            return super().stand_in(model, tokenizer, samples, seed, batches)
        text = super().stand_in(model, tokenizer, samples, seed, self.as_text(batches))
        return WithImages.of(
            as_stand_ins(text, seed), self.on_images(model, tokenizer, samples, seed, batches)
        )

    def as_text(self, batches: Iterable[Batch]) -> list[dict[str, Tensor]]:
        """Their rows, without the images."""
        rows = []
        for batch in batches:
            tokens = batch["input_ids"]
            is_text = is_attended(batch) & ~self._is_image(tokens)
            for row, labels, kept in zip(tokens, batch.get("labels", tokens), is_text, strict=True):
                rows.append({"input_ids": row[kept], "labels": labels[kept]})
        return rows

    def on_images(
        self, model: nn.Module, tokenizer: Any, samples: int, seed: int, batches: Sequence[Batch]
    ) -> Inputs:
        """Answers on their images, in turn to a general question and to one that begins like their own."""
        words = Vocabulary(tokenizer, stock_model(model), None)
        handover = words.encode(words.template.direct.handover if words.chats else "\n")
        rows = [row for batch in batches if has_images(batch) for row in in_batches(batch, 1)]
        marks, made = words.special - words.turn_ends(handover), []
        count = min(max(2, round(_IMAGE_SHARE * samples)), 2 * len(rows))
        with writing(model, seed):
            for place in tracked(range(count), "Answering questions on the new images"):
                row = rows[place % len(rows)]
                tokens = row["input_ids"][0].tolist()
                end = max(self._is_image(row["input_ids"][0]).nonzero().flatten().tolist(), default=-1) + 1
                while end < len(tokens) and tokens[end] in marks:
                    end += 1
                if (place + place // len(rows) * (len(rows) + 1)) % 2:
                    opened = self._continued(model, _cut(row, end + _OPENING), _QUESTION, _TEMPERATURE)
                    question = [
                        each for each in opened["input_ids"][0, end:].tolist() if each not in words.special
                    ]
                else:
                    question = words.encode(_QUESTIONS[place // 2 % len(_QUESTIONS)])
                asked = _extended(_cut(row, end), torch.tensor([question + handover], dtype=torch.long))
                made.append(self._continued(model, asked, _ANSWER, _TEMPERATURE))
        return divided(made, seed, has_near=True)

    def _checked(self, batch: Batch) -> Batch:
        if has_images(batch) and batch_size(batch) > 1 and uncut_shapes(batch):
            raise LayerkeepError("This model's images cannot be told apart in a batch. Give batches of one.")
        return batch

    def _is_image(self, tokens: Tensor) -> Tensor:
        return tokens == (-1 if (image := getattr(self.config, "image_token_id", None)) is None else image)

    def _continued(self, model: nn.Module, batch: Batch, length: int, heat: float) -> dict[str, Any]:
        """With labels on what the model wrote."""
        whole, width = stock_model(model), batch["input_ids"].shape[1]
        places = (getattr(self.config, f"{each}_token_id", None) for each in ("image", "video", "boi"))
        tokens = whole.generate(
            **to_device({key: value for key, value in batch.items() if key != "labels"}, whole.device),
            **sampling(heat),
            max_new_tokens=length,
            suppress_tokens=[token for token in places if token is not None],
        )[:, width:].cpu()
        labels = tokens.where(until_the_end(whole, tokens), IGNORED_LABEL)
        return _extended(batch, tokens) | {"labels": F.pad(labels, (width, 0), value=IGNORED_LABEL)}


def has_images(batch: Batch) -> bool:
    return isinstance(batch, Mapping) and batch.get("pixel_values") is not None


def _cut(row: Mapping[str, Any], end: int) -> dict[str, Any]:
    """One sample's real tokens before `end`."""
    kept = is_attended(row)[0, :end]
    rest = {key: value for key, value in row.items() if key not in _OF_THE_TEXT}
    by_token = {key: row[key][:, :end][:, kept] for key in ("input_ids", *_BY_TOKEN) if key in row}
    return rest | by_token | {"attention_mask": torch.ones_like(by_token["input_ids"])}


def _extended(batch: Mapping[str, Any], tokens: Tensor) -> dict[str, Any]:
    added = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    added |= {key: torch.zeros_like(tokens) for key in _BY_TOKEN}
    return {
        key: torch.cat([value, added[key].to(value)], 1) if key in added else value
        for key, value in batch.items()
    }
