"""Taggers and masked language models, with an answer for each token of the input."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from layerkeep.calling.batches import Batch, in_batches
from layerkeep.calling.objective import Objective
from layerkeep.calling.prediction import IGNORED_LABEL
from layerkeep.kinds.classifier import checked_head
from layerkeep.kinds.general_texts import GeneralTexts
from layerkeep.kinds.kind import Kind, class_name, is_attended, longest_text, text_tokenizer, tokenized
from layerkeep.kinds.stand_ins import divided, some_of

_MASKED_SHARE = 0.15


class Tagger(Kind):
    name = "tagger"
    endings = ("ForTokenClassification",)
    peft_task = "TOKEN_CLS"
    content = "text"
    likelihood = "masked-lm"
    has_classes = True

    def auto_class(self, content: str) -> str:
        return "AutoModelForTokenClassification"

    def stand_in(
        self, model: nn.Module, tokenizer: Any, samples: int, seed: int, new: Iterable[Batch] | None = None
    ) -> Iterable[Batch]:
        return checked_head(self, model, super().stand_in(model, tokenizer, samples, seed, new))

    def whole_answer(
        self, objective: Objective, sample: Batch, tokenizer: Any, classes: Sequence[str] | None
    ) -> str | None:
        """The tokens whose tag is not the first, which by custom stands for none."""
        if tokenizer is None or not isinstance(sample, Mapping) or "input_ids" not in sample:
            return None
        is_real = is_attended(sample)[0].cpu()
        tags = objective.predict(sample).outputs[0, -len(is_real) :].argmax(-1).cpu()[is_real].tolist()
        pairs = zip(sample["input_ids"][0].cpu()[is_real].tolist(), tags, strict=True)
        found = [f"{tokenizer.decode([token])}/{class_name(tag, classes)}" for token, tag in pairs if tag]
        return " ".join(found) or f"all {class_name(0, classes)}"


class MaskedLM(Kind):
    name = "masked language model"
    endings = ("ForMaskedLM",)
    content = "text"
    likelihood = "masked-lm"
    writes_text = True
    needs_data = False

    def auto_class(self, content: str) -> str:
        return "AutoModelForMaskedLM"

    def encoded(
        self, processor: Any, inputs: list[Any], texts: list[str] | None, longest: int | None
    ) -> Batch:
        """With some tokens hidden, and at least one of each text. Only those count."""
        tokenizer, batch = text_tokenizer(processor), tokenized(processor, inputs, texts, longest)
        tokens = batch["input_ids"]
        lots = torch.rand(tokens.shape, generator=torch.Generator().manual_seed(int(tokens.sum())))
        lots[torch.isin(tokens, torch.tensor(tokenizer.all_special_ids))] += 1
        lots[~is_attended(batch)] += 2
        is_hidden = (lots < _MASKED_SHARE) | (lots == lots.amin(1, keepdim=True))
        hidden = tokens.masked_fill(is_hidden, tokenizer.mask_token_id)
        return batch | {"input_ids": hidden, "labels": tokens.masked_fill(~is_hidden, IGNORED_LABEL)}

    def stand_in(
        self, model: nn.Module, tokenizer: Any, samples: int, seed: int, new: Iterable[Batch] | None = None
    ) -> Iterable[Batch]:
        """Mostly general texts, since on the new task's the model is meant to change."""
        if self.config is None:
            return super().stand_in(model, tokenizer, samples, seed, new)
        near = [] if new is None else some_of(new, max(1, samples // 4), seed)
        texts = GeneralTexts(text_tokenizer(tokenizer), seed).mixed(samples - samples // 4 * bool(near))
        general = in_batches(self.encoded(tokenizer, texts, None, longest_text(self.config)))
        return divided([*general, *near], seed, bool(near))

    def held(self, model: nn.Module, batches: Iterable[Batch]) -> list[Batch]:
        """With their labels, which tell the hidden tokens."""
        return list(batches)
