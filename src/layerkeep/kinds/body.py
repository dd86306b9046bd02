"""A stock model without its head. While that head is new, all that the model knows lies in its body."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from layerkeep.calling.batches import Batch
from layerkeep.kinds.embedding import TEXT_KEYS, Encoder
from layerkeep.kinds.kind import Kind, stock_model, text_tokenizer
from layerkeep.kinds.seq2seq import Seq2Seq
from layerkeep.kinds.stand_ins import divided, some_of


class Body(Encoder):
    name = "model's body"

    def __init__(self, whole: Kind) -> None:
        super().__init__(whole.config)
        self._whole = whole

    @staticmethod
    def lies_in(whole: Kind, model: nn.Module) -> bool:
        stock = stock_model(model)
        has_head = getattr(stock, "base_model", stock) is not stock
        return has_head and whole.needs_data and not isinstance(whole, Seq2Seq)

    def stand_in(
        self, model: nn.Module, tokenizer: Any, samples: int, seed: int, new: Iterable[Batch] | None = None
    ) -> Iterable[Batch]:
        """General texts where those are inputs of the model's, and else the new task's inputs."""
        inputs = [] if new is None else self.held(model, some_of(new, samples, seed))
        is_text = tokenizer is not None and all(set(each) <= set(TEXT_KEYS) for each in inputs)
        if not inputs or (is_text and _spells_english(text_tokenizer(tokenizer))):
            return super().stand_in(model, tokenizer, samples, seed, new)
        return divided(inputs, seed, has_near=True)

    def arguments(self, model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return self._whole.arguments(model, inputs)

    def call(self, model: nn.Module, arguments: dict[str, Any]) -> Any:
        """Through the whole model, whose wrappers may have to gather its weights."""
        states: list[Tensor] = []
        with stock_model(model).base_model.register_forward_hook(lambda _, __, own: states.append(own[0])):
            self._whole.call(model, arguments)
        return states


def _spells_english(tokenizer: Any) -> bool:
    """A model of proteins, for one, does not."""
    return "river" in tokenizer.decode(tokenizer("river")["input_ids"])
