"""Models that answer a question by marking where the answer starts and ends in a passage."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from layerkeep.calling.batches import Batch
from layerkeep.calling.objective import Objective
from layerkeep.kinds.kind import Kind

_NEVER = -1e4  # a logit that half precision can hold


class Extractive(Kind):
    name = "model that extracts answers"
    endings = ("ForQuestionAnswering", "ForQuestionAnsweringSimple")
    peft_task = "QUESTION_ANS"
    content = "text"
    input_columns, text_columns = ("question",), ("context", "passage", "text")
    likelihood = "categorical"
    label_keys = (*Kind.label_keys, "start_positions", "end_positions")

    def auto_class(self, content: str) -> str:
        return "AutoModelForQuestionAnswering"

    def outputs(self, result: Any) -> Tensor:
        """Two choices among the tokens."""
        return torch.stack([result.start_logits, result.end_logits], 2)

    def without_padding(self, outputs: Tensor, batch: Mapping[str, Any]) -> Tensor:
        if (mask := self.mask(batch)) is None:
            return outputs
        return outputs[:, -mask.shape[1] :].masked_fill(mask[..., None] == 0, _NEVER)

    def whole_answer(
        self, objective: Objective, sample: Batch, tokenizer: Any, classes: Sequence[str] | None
    ) -> str | None:
        outputs = objective.predict(sample).outputs
        if outputs.ndim != 3:  # from forward=
            return None
        starts, ends = outputs[0].float().log_softmax(0).exp().unbind(1)
        start, end = divmod(int(starts.outer(ends).triu().argmax()), len(ends))
        if tokenizer is None:
            return f"tokens {start} to {end}"
        return repr(tokenizer.decode(sample["input_ids"][0, start : end + 1]))
