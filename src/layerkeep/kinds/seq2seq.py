"""Models with an encoder and a decoder, whose outputs lie along the labels and not along the input."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from layerkeep.calling.batches import Batch, in_batches
from layerkeep.calling.objective import Objective
from layerkeep.calling.padding import SCORED
from layerkeep.kinds.decoding import answer_tokens, answered, writing
from layerkeep.kinds.instructions import Instructions
from layerkeep.kinds.kind import Content, Kind, longest_text, stock_model, takes, text_tokenizer, tokenized
from layerkeep.kinds.stand_ins import divided, some_of

ANSWER_LENGTH = 24
_WHOLE_ANSWER_LENGTH = 64
_NEAR_SHARE = 1 / 4
_SAMPLES_A_PASS = 64
_OF_THE_ANSWER = ("labels", "decoder_input_ids", "decoder_attention_mask", SCORED)


class Seq2Seq(Kind):
    name = "model with an encoder and a decoder"
    endings: ClassVar[tuple[str, ...]] = ("ForConditionalGeneration", "MTModel", "EncoderDecoderModel")
    content: ClassVar[Content] = "text"
    input_columns: ClassVar[tuple[str, ...]] = ("prompt", "source", "instruction", "input", "article")
    writes_text = True
    needs_data = False
    likelihood = "masked-lm"

    @classmethod
    def owns(cls, architecture: str, config: Any) -> bool:
        return super().owns(architecture, config) and getattr(config, "is_encoder_decoder", False)

    def auto_class(self, content: str) -> str:
        return "AutoModelForSeq2SeqLM"

    def encoded(
        self, processor: Any, inputs: list[Any], texts: list[str] | None, longest: int | None
    ) -> Batch:
        batch = tokenized(processor, inputs, longest=longest)
        return {key: batch[key] for key in ("input_ids", "attention_mask")}

    def is_incomplete(self, batch: Batch) -> bool:
        return isinstance(batch, Mapping) and batch.keys().isdisjoint(_OF_THE_ANSWER)

    def completed(self, model: nn.Module, batch: Batch) -> Batch:
        """With the model's likeliest answers."""
        return answered(model, batch, _WHOLE_ANSWER_LENGTH, self._start(model, batch))

    def _start(self, model: nn.Module, batch: Batch) -> Tensor | None:
        """The tokens with which the decoder begins, if they are more than its first."""
        return None

    def arguments(self, model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The model makes its decoder's inputs from the labels."""
        arguments = {key: value for key, value in inputs.items() if key != SCORED}
        needs_labels = "decoder_input_ids" not in inputs and takes(model, "labels")
        return arguments if needs_labels else super().arguments(model, arguments)

    def mask(self, batch: Mapping[str, Any]) -> Tensor | None:
        """The batch's `attention_mask` is the encoder's."""
        return batch.get(SCORED if SCORED in batch else "decoder_attention_mask")

    def stand_in(
        self, model: nn.Module, tokenizer: Any, samples: int, seed: int, new: Iterable[Batch] | None = None
    ) -> Iterable[Batch]:
        """The model's answers to many kinds of task, some of them on the new task's inputs."""
        if stock_model(model).main_input_name != "input_ids":
            return super().stand_in(model, tokenizer, samples, seed, new)
        tokenizer, longest = text_tokenizer(tokenizer), longest_text(self.config)
        count = 0 if new is None else max(1, round(_NEAR_SHARE * samples))
        rows = (
            [row for batch in some_of(new, count, seed) for row in batch["input_ids"]]
            if new is not None
            else []
        )
        near = [tokenizer.decode(row, skip_special_tokens=True) for row in rows]

        def answers(texts: list[str], heat: float) -> list[dict[str, Any]]:
            inputs = self.encoded(tokenizer, texts, None, longest)
            return [
                answered(model, each, ANSWER_LENGTH, heat=heat)
                for each in in_batches(inputs, _SAMPLES_A_PASS)
            ]

        with writing(model, seed):
            instructions = Instructions(tokenizer, seed)
            own_texts = [
                tokenizer.decode(answer_tokens(batch, row), skip_special_tokens=True)
                for batch in answers(instructions.for_texts(max(1, samples // 2)), heat=0.8)
                for row in range(len(batch[SCORED]))
            ]
            asked = instructions.near(near, count) + instructions.general(own_texts, samples - count)
            batches = answers(asked, heat=0.0)
        return divided([part for batch in batches for part in in_batches(batch)], seed, bool(count))

    def held(self, model: nn.Module, batches: Iterable[Batch]) -> list[Batch]:
        with writing(model, 0):
            return [self.completed(model, each) if self.is_incomplete(each) else each for each in batches]

    def whole_answer(
        self, objective: Objective, sample: Batch, tokenizer: Any, classes: Sequence[str] | None
    ) -> str | None:
        if tokenizer is None or not isinstance(sample, Mapping):
            return None
        tokens = answer_tokens(self.completed(objective.model, without_answer(sample)), 0)
        return repr(tokenizer.decode(tokens, skip_special_tokens=True))


def without_answer(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if key not in _OF_THE_ANSWER}
