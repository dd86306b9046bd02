"""Models that give a vector for each input: bare encoders, sentence-transformers, and two towers."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from layerkeep.calling.batches import Batch, in_batches, is_column
from layerkeep.kinds.general_texts import GeneralTexts
from layerkeep.kinds.kind import Kind, longest_text, stock_model, text_tokenizer, tokenized
from layerkeep.kinds.stand_ins import divided, some_of
from layerkeep.system.errors import warn

_NEAR_SHARE = 1 / 2
_MAIN_INPUTS = ("input_ids", "pixel_values", "input_features", "input_values")
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
TEXT_KEYS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


class Embedding(Kind):
    """Its outputs are [samples, vectors, values], and each of a sample's vectors counts."""

    name = "model that embeds its inputs"
    input_columns: ClassVar[tuple[str, ...]] = ("anchor", "query", "sentence1", "sentence_0")
    likelihood = "cosine"
    reads_labels = needs_data = False

    def allows(self, likelihood: str | None) -> bool:
        return likelihood in (None, self.likelihood, "gaussian")

    def stand_in(
        self, model: nn.Module, tokenizer: Any, samples: int, seed: int, new: Iterable[Batch] | None = None
    ) -> Iterable[Batch]:
        if not self._takes_text(model):
            return super().stand_in(model, tokenizer, samples, seed, new)
        tokenizer = getattr(stock_model(model), "tokenizer", None) if tokenizer is None else tokenizer
        count = max(1, round(_NEAR_SHARE * samples))
        inputs = [] if new is None else self.held(model, some_of(new, count, seed))
        # The new task's texts are meant to move. Its images and sounds are all that we have of those.
        near = [each for each in inputs if not each.keys().isdisjoint(_MAIN_INPUTS[1:])]
        texts = GeneralTexts(text_tokenizer(tokenizer), seed).mixed(max(1, samples - count * bool(near)))
        return divided([*in_batches(self._of_texts(model, tokenizer, texts)), *near], seed, new is not None)

    def _takes_text(self, model: nn.Module) -> bool:
        return True

    def _of_texts(self, model: nn.Module, tokenizer: Any, texts: list[str]) -> Batch:
        return tokenized(tokenizer, texts, longest=longest_text(self.config))


class Encoder(Embedding):
    """A Transformers model without a head. How it is pooled is not known, so the usual ways all count."""

    name = "encoder"
    peft_task = "FEATURE_EXTRACTION"

    @staticmethod
    def is_one(model: Any) -> bool:
        is_stock = type(model).__module__.startswith("transformers.") and type(model).__name__.endswith(
            "Model"
        )
        return is_stock and getattr(model, "base_model", None) is model

    def auto_class(self, content: str) -> str:
        return "AutoModel"

    def outputs(self, result: Any) -> Tensor:
        states: Tensor = result["last_hidden_state"] if isinstance(result, Mapping) else result[0]
        return states.flatten(2).mT if states.ndim == 4 else states

    def without_padding(self, outputs: Tensor, batch: Mapping[str, Any]) -> Tensor:
        """The mean over the positions, and the first and the last of them."""
        mask = batch.get("attention_mask")
        if mask is None or mask.shape != outputs.shape[:2]:
            mask = outputs.new_ones(outputs.shape[:2])
        shares = (mask / mask.sum(1, keepdim=True).clamp(min=1)).to(outputs)
        first = outputs.take_along_dim(mask.int().argmax(1)[:, None, None], 1)
        last = outputs.take_along_dim(mask.int().cumsum(1).argmax(1)[:, None, None], 1)
        return torch.cat([shares[:, None] @ outputs, first, last], 1)

    def _takes_text(self, model: nn.Module) -> bool:
        return bool(stock_model(model).main_input_name == "input_ids")


class SentenceEmbedding(Embedding):
    """A `SentenceTransformer`. A batch is a list of texts, their features, or its trainer's columns."""

    endings = ("SentenceTransformer",)
    content = "text"

    def encoded(
        self, processor: Any, inputs: list[Any], texts: list[str] | None, longest: int | None
    ) -> Batch:
        return inputs

    def is_incomplete(self, batch: Batch) -> bool:
        return is_column(batch)

    def completed(self, model: nn.Module, batch: Batch) -> Batch:
        """A model that reads queries and documents differently is given each text as both."""
        whole, texts = stock_model(model), list(batch)
        prompts = {
            task: next(filter(None, map(whole.prompts.get, (*names, whole.default_prompt_name))), None)
            for task, names in _PROMPT_NAMES.items()
        }
        has_towers = any(task in getattr(module, "sub_modules", ()) for module in whole for task in prompts)
        if not (has_towers or any(prompts.values())):
            return dict(whole.preprocess(texts))
        return {
            f"{task}_{key}": value
            for task, prompt in prompts.items()
            for key, value in whole.preprocess(texts, prompt=prompt, task=task).items()
        }

    def call(self, model: nn.Module, arguments: dict[str, Any]) -> Any:
        return {
            "vectors": torch.stack([model(each)["sentence_embedding"] for each in _columns(arguments)], 1)
        }

    def outputs(self, result: Any) -> Tensor:
        vectors: Tensor = result["vectors"]
        return vectors

    def held(self, model: nn.Module, batches: Iterable[Batch]) -> list[Batch]:
        whole = (self.completed(model, each) if self.is_incomplete(each) else each for each in batches)
        return [column for each in whole for column in _columns(self.arguments(model, each))]

    def _takes_text(self, model: nn.Module) -> bool:
        return bool(stock_model(model).supports("text"))

    def _of_texts(self, model: nn.Module, tokenizer: Any, texts: list[str]) -> Batch:
        return self.completed(model, texts)


class TwoTowers(Embedding):
    """CLIP and its kin. A batch has as many texts as images, or only one of the two."""

    name = "model with two towers"
    endings = ("CLIPModel", "SiglipModel", "Siglip2Model")
    content = "image"
    input_columns, text_columns = (), ("caption", "text", "sentence", "description")
    label_keys = (*Kind.label_keys, "return_loss")

    def auto_class(self, content: str) -> str:
        return "AutoModel"

    def encoded(
        self, processor: Any, inputs: list[Any], texts: list[str] | None, longest: int | None
    ) -> Batch:
        """Images without captions get general texts, so that both towers count."""
        if isinstance(inputs[0], str):
            return tokenized(processor, inputs, longest=longest)
        images = dict(processor.image_processor(inputs, return_tensors="pt"))
        seed = int(images["pixel_values"].abs().sum())
        texts = texts or GeneralTexts(text_tokenizer(processor), seed).mixed(len(inputs))
        return images | tokenized(processor, texts, longest=longest)

    def call(self, model: nn.Module, arguments: dict[str, Any]) -> Any:
        whole = stock_model(model)
        text = {key: value for key, value in arguments.items() if key in TEXT_KEYS}
        image = {key: value for key, value in arguments.items() if key not in TEXT_KEYS}
        if text and image:
            return model(**arguments)
        tower = whole.get_text_features(**text) if text else whole.get_image_features(**image)
        return {"text_embeds" if text else "image_embeds": tower.pooler_output}

    def outputs(self, result: Any) -> Tensor:
        return torch.stack([result[key] for key in ("text_embeds", "image_embeds") if key in result], 1)

    def stand_in(
        self, model: nn.Module, tokenizer: Any, samples: int, seed: int, new: Iterable[Batch] | None = None
    ) -> Iterable[Batch]:
        if new is None:
            warn("Without data, only the tower for text is measured. Give images to have both count.")
        return super().stand_in(model, tokenizer, samples, seed, new)


def _columns(features: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The trainer's collator puts a column's name before each of its features."""
    prefixes = [key.removesuffix(main) for key in features for main in _MAIN_INPUTS if key.endswith(main)]
    return [
        {key.removeprefix(prefix): value for key, value in features.items() if key.startswith(prefix)}
        for prefix in dict.fromkeys(prefixes or [""])
    ]
