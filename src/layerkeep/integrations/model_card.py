"""A section on the protection, in each model card that a trainer or PEFT writes for those weights."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from layerkeep.integrations.summary import harmless
from layerkeep.system.files import atomic_write
from layerkeep.system.sharding.shards import local_part

_BEGIN, _END = "<!-- layerkeep -->", "<!-- /layerkeep -->"
_SECTION = re.compile(rf"\n*{_BEGIN}.*?{_END}\n?", re.DOTALL)
_TENSORS_SAMPLED, _VALUES_SAMPLED = 32, 16


class ModelCard:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._section = model, ""
        self._names: list[str] = []
        self._sample: list[Any] = []

    def describe(self, step: int, sentences: Sequence[str]) -> None:
        """This holds for the present weights, and is left out once they have changed."""
        names = [name for name, weight in self._model.named_parameters() if weight.requires_grad]
        stride = len(names) // _TENSORS_SAMPLED | 1  # odd, to meet both of LoRA's factors
        self._names = names[::stride]
        self._sample = self._sampled()
        text = " ".join([f"These weights are from step {step} of a tuning under layerkeep.", *sentences])
        meaning = "Drift means the KL divergence from the model's predictions when its protection began."
        self._section = f"\n\n{_BEGIN}\n## Protection against forgetting\n\n{text} {meaning}\n{_END}\n"

    def amend(self, output_dir: str | Path) -> None:
        """Any other README is left alone."""
        path = Path(output_dir) / "README.md"
        with harmless("The model card does not record the protection"):
            if path.is_file() and (card := path.read_text(encoding="utf-8")).startswith("---"):
                section = self._section if self._sampled() == self._sample else ""
                with atomic_write(path) as temporary:
                    temporary.write_text(
                        _SECTION.sub("\n", card).rstrip() + (section or "\n"), encoding="utf-8"
                    )

    def _sampled(self) -> list[Any]:
        """Rounded, since a script may cast the weights before it saves them."""
        weights = dict(self._model.named_parameters())
        parts = (local_part(weights[name]).detach().flatten() for name in self._names if name in weights)
        return [part[:: max(1, len(part) // _VALUES_SAMPLED)].to(torch.bfloat16).tolist() for part in parts]
