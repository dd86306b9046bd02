"""Causal language models, which predict each next token, and can write their own old data."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from layerkeep.calling.batches import Batch
from layerkeep.calling.prediction import IGNORED_LABEL
from layerkeep.kinds.kind import NEEDS_OLD_INPUTS, Kind, is_attended, takes
from layerkeep.system.errors import LayerkeepError
from layerkeep.writing.generation import self_generated

_PASSAGE_LENGTH = 64
_WITH_OTHER_INPUTS = "ForConditionalGeneration"


class CausalLM(Kind):
    name = "language model"
    endings: ClassVar[tuple[str, ...]] = ("ForCausalLM", "LMHeadModel", "ModelWithLMHead", _WITH_OTHER_INPUTS)
    reads_rows = writes_text = True
    needs_data = False
    likelihood = "causal-lm"
    score = "perplexity"

    @classmethod
    def owns(cls, architecture: str, config: Any) -> bool:
        has_encoder = architecture.endswith(_WITH_OTHER_INPUTS) and getattr(
            config, "is_encoder_decoder", False
        )
        return super().owns(architecture, config) and not has_encoder

    def auto_class(self, content: str) -> str:
        # For a model that also takes other inputs, AutoModelForCausalLM may load only a part.
        has_other_inputs = self.config.architectures[0].endswith(_WITH_OTHER_INPUTS)
        return "AutoModelForImageTextToText" if has_other_inputs else "AutoModelForCausalLM"

    def arguments(self, model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
        # With a cache, Transformers lets the documents of a packed row see each other.
        defaults = {"use_cache": False} if takes(model, "use_cache") else {}
        return defaults | super().arguments(model, inputs)

    def targets(self, batch: Mapping[str, Any]) -> Any:
        """Every token is scored, but for those that open a document in a packed row."""
        tokens, positions = batch.get("input_ids"), batch.get("position_ids")
        if isinstance(tokens, Tensor) and isinstance(positions, Tensor) and positions.shape == tokens.shape:
            return tokens.masked_fill(positions == 0, IGNORED_LABEL)
        return tokens

    def stand_in(
        self, model: nn.Module, tokenizer: Any, samples: int, seed: int, new: Iterable[Batch] | None = None
    ) -> Iterable[Batch]:
        if self.config is None:  # a user's own module, which cannot generate
            raise LayerkeepError(NEEDS_OLD_INPUTS)
        if tokenizer is None:
            raise LayerkeepError(
                "Without old data, the base model writes some itself, which takes its tokenizer. "
                "Pass tokenizer=."
            )
        context = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        length = min(_PASSAGE_LENGTH, context // 2) if context else _PASSAGE_LENGTH  # a template needs room
        return self_generated(
            model,
            tokenizer,
            near=new,
            samples=samples,
            length=length if new is None else None,
            seed=seed,
            distributed=False,
        )

    def shown_input(self, sample: Mapping[str, Any], tokenizer: Any, targets: Any, from_end: int) -> str:
        """It ends before the token that changed most."""
        is_shown = is_attended(sample)
        is_scored = is_shown & (targets.to(is_shown.device) >= 0)
        is_shown[int(is_scored.nonzero()[-from_end]) :] = False
        return str(tokenizer.decode(sample["input_ids"][is_shown]))
