"""What `layerkeep audit` reads from a user's files, as the arguments of `audit`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from layerkeep.data.examples import Examples
from layerkeep.data.readers.language_rows import read_language_rows
from layerkeep.kinds.classifier import class_names
from layerkeep.kinds.kind import NEEDS_OLD_INPUTS, Kind
from layerkeep.models import checkpoint_data, kind_data
from layerkeep.models.checkpoint_data import Data, batches_for
from layerkeep.models.checkpoints import Checkpoint
from layerkeep.system.errors import LayerkeepError

_MOST_WIDENED_WEIGHTS = 600_000_000


@dataclass(frozen=True)
class AuditFiles:
    old: Data | None
    new: Data | None

    @classmethod
    def read(
        cls,
        kind: Kind,
        old: str | None,
        new: str | None,
        data_dir: Path | None,
        input_column: list[str] | None,
        label_column: str | None,
    ) -> Self:
        if old is None and label_column:
            raise LayerkeepError("--label-column names a column of --old. Give that data, or leave it out.")
        if old is None and new is None and kind.needs_data:
            raise LayerkeepError(NEEDS_OLD_INPUTS)

        def data(source: str, label: str | None, is_old: bool) -> Data:
            has_rows = kind.reads_rows and not (kind.content and kind_data.holds_images(source))
            if has_rows and len(columns := input_column or ()) < 2:
                return read_language_rows(source, *columns, needs_answers=False, label_column=label)
            return checkpoint_data.read_data([source], kind, data_dir, input_column, label, is_old)[0]

        return cls(
            None if old is None else data(old, label_column, True),
            None if new is None else data(new, None, False),
        )

    @property
    def any(self) -> Data | None:
        return self.new if self.old is None else self.old

    @property
    def examples(self) -> Examples | None:
        """The old ones, to which the findings' indices refer."""
        return self.old if isinstance(self.old, Examples) else None

    def arguments(self, base: Checkpoint, max_length: int | None) -> dict[str, Any]:
        kind = base.kind
        is_classified = isinstance(self.any, Examples) and not kind.content
        found: dict[str, Any] = {"tokenizer": None if is_classified else base.processor}
        if self.examples:
            has_labels = kind.reads_labels and not kind.content
            classes = class_names(base.model)
            labels = (
                checkpoint_data.labels_for(base, self.examples, classes, max_length) if has_labels else None
            )
            found["data"] = batches_for(base, self.examples, max_length, labels)
        elif isinstance(self.old, list):
            scored = [row for row in self.old if row.completion and str(row.completion).strip()]
            found |= {"prompts": self.old, "data": batches_for(base, scored, max_length) if scored else None}
        if self.new is not None:
            found["new"] = self.new if isinstance(self.new, list) else batches_for(base, self.new, max_length)
        return found


def widen_if_slow(*models: nn.Module) -> None:
    """A processor without instructions for bfloat16 is several times quicker in float32.

    Large models stay as they are, since their memory would double. Weights that the models share stay shared.
    """
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return
    tensors = [each for model in models for each in (*model.parameters(), *model.buffers())]
    is_plain = all(type(each) in (Tensor, nn.Parameter) and each.device.type == "cpu" for each in tensors)
    if not is_plain or sum(each.numel() for each in models[0].parameters()) > _MOST_WIDENED_WEIGHTS:
        return
    narrow = [(each, (each.data_ptr(), each.shape)) for each in tensors if each.dtype == torch.bfloat16]
    wide: dict[object, Tensor] = {}
    for tensor, key in narrow:
        if key not in wide:
            wide[key] = tensor.data.float()
        tensor.data = wide[key]
