"""A stock model without its head. While that head is new, all that the model knows lies in its body."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from layerkeep.calling.batches import Batch
from layerkeep.kinds.embedding import Encoder
from layerkeep.kinds.kind import Kind, stock_model
from layerkeep.kinds.seq2seq import Seq2Seq
from layerkeep.kinds.stand_ins import divided, some_of


class Body(Encoder):
    name = "model's body"
    peft_task = None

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
        if new is None or (tokenizer is not None and self._takes_text(model)):
            return super().stand_in(model, tokenizer, samples, seed, new)
        return divided(self.held(model, some_of(new, samples, seed)), seed, has_near=True)

    def arguments(self, model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return self._whole.arguments(model, inputs)

    def call(self, model: nn.Module, arguments: dict[str, Any]) -> Any:
        """Through the whole model, whose wrappers may have to gather its weights."""
        states: list[Tensor] = []
        with stock_model(model).base_model.register_forward_hook(lambda _, __, own: states.append(own[0])):
            self._whole.call(model, arguments)
        return states
