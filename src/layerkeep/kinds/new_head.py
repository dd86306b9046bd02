"""A stock model under a head that is yet to be trained. All that it knows lies in its body."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from layerkeep.calling.batches import Batch
from layerkeep.kinds.embedding import Encoder
from layerkeep.kinds.kind import Kind, stock_model, unloaded_weights


class Body(Encoder):
    """Holding a new head's random outputs would only keep it from learning, so its input is held."""

    name = "body under a new head"

    def __init__(self, whole: Kind) -> None:
        super().__init__(whole.config)
        self._whole, self.content = whole, whole.content  # type: ignore[misc]

    def stand_in(
        self, model: nn.Module, tokenizer: Any, samples: int, seed: int, new: Iterable[Batch] | None = None
    ) -> Iterable[Batch]:
        if tokenizer is None:
            return Kind.stand_in(self, model, tokenizer, samples, seed, new)
        return super().stand_in(model, tokenizer, samples, seed, new)

    def arguments(self, model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return self._whole.arguments(model, inputs)

    def call(self, model: nn.Module, arguments: dict[str, Any]) -> Any:
        """Through the whole model, whose wrappers may gather its weights or add an adapter's tokens."""
        results: list[Tensor] = []
        with stock_model(model).base_model.register_forward_hook(lambda _, __, own: results.append(own[0])):
            self._whole.call(model, arguments)
        return {"last_hidden_state": results[0]}


def has_new_head(model: nn.Module) -> bool:
    """It was not in the checkpoint, and its biases are still zero, as no trained ones are."""
    biases = [value for name, value in unloaded_weights(model).items() if name.endswith("bias")]
    return bool(biases) and not any(bias.any() for bias in biases)
