"""Semantic segmenters, with a class for each pixel of a coarser grid than the image's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layerkeep.calling.batches import Batch, batch_size
from layerkeep.calling.objective import Objective
from layerkeep.calling.prediction import IGNORED_LABEL
from layerkeep.kinds.kind import Kind, class_name

_GRID, _HELD_EVERY = 128, 5  # a probe keeps one pixel in 25, since it stores the logits of each
_MOST_SHOWN = 3


class Segmenter(Kind):
    name = "segmenter"
    endings = ("ForSemanticSegmentation",)
    content = "image"
    likelihood = "categorical"

    def auto_class(self, content: str) -> str:
        return "AutoModelForSemanticSegmentation"

    def at_positions(self, by_position: Tensor, outputs: Tensor) -> Tensor:
        if by_position.ndim != 3 or outputs.ndim != 4:
            return by_position
        labels = F.interpolate(by_position[:, None].float(), outputs.shape[2:], mode="nearest")[:, 0].long()
        ignored = getattr(self.config, "semantic_loss_ignore_index", IGNORED_LABEL)
        return labels.masked_fill(labels == ignored, IGNORED_LABEL)

    def held(self, model: nn.Module, batches: Iterable[Batch]) -> list[Batch]:
        """With labels that only choose the pixels."""
        grid = torch.full((1, _GRID, _GRID), IGNORED_LABEL, dtype=torch.int8)
        grid[:, ::_HELD_EVERY, ::_HELD_EVERY] = 0
        return [
            {**each, "labels": grid.repeat(batch_size(each), 1, 1)} if isinstance(each, Mapping) else each
            for each in super().held(model, batches)
        ]

    def whole_answer(
        self, objective: Objective, sample: Batch, tokenizer: Any, classes: Sequence[str] | None
    ) -> str | None:
        """The classes that cover most of the image."""
        pixels = objective.predict(sample).outputs[0].argmax(0).flatten()
        shares, numbers = (pixels.bincount() / len(pixels)).sort(descending=True)
        pairs = zip(numbers[:_MOST_SHOWN].tolist(), shares.tolist(), strict=False)
        return ", ".join(f"{class_name(number, classes)} {share:.0%}" for number, share in pairs if share)
