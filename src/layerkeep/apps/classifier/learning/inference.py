"""A model folder's classifier, for programs."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from layerkeep.apps.classifier.folder.manifest import ModelFolder
from layerkeep.apps.classifier.folder.stored import load_classifier
from layerkeep.apps.classifier.learning.answers import answers_for, feature_batches
from layerkeep.apps.classifier.learning.embedding import placed
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.data.examples import Examples
from layerkeep.system.errors import LayerkeepError

Input = str | os.PathLike[str] | Image


class LoadedModel(nn.Module):
    """What `load_model` returns. Its inputs are texts, or else images as paths or PIL images."""

    def __init__(self, network: NamedClassifier) -> None:
        super().__init__()
        self.network = network

    @property
    def classes(self) -> list[str]:
        """The names of the logits, in order."""
        return list(self.network.classes)

    def forward(self, inputs: Tensor) -> Tensor:
        """The logits for a batch that `encode` made."""
        logits: Tensor = self.network(inputs)
        return logits

    def encode(self, inputs: Input | Iterable[Input]) -> Tensor:
        """One batch, prepared as in training, on the model's device."""
        if not (examples := self._examples(inputs)).count:
            raise LayerkeepError("There is nothing to encode. Give at least one input.")
        return placed(self.network, self.network.encoder(map(examples.read, range(examples.count))))

    def probabilities(self, inputs: Input | Iterable[Input]) -> Tensor:
        """A row for each input and a column for each of `classes`, on the CPU."""
        examples, head = self._examples(inputs), self.network.head
        batches = feature_batches(self.network, examples)
        none = torch.empty(0, len(self.classes), device="cpu")
        return torch.cat([none, *(head.probabilities(features).cpu() for features in batches)])

    def predict(self, inputs: Input | Iterable[Input], *, reject: float | None = None) -> Any:
        """The likeliest class of one input, or a list of them for several, which is far faster than a loop.

        A model that has learned several labels for a sample gives a list of classes in place of each class.

        Args:
            reject: Give None for an input unlike anything learned. This share of the inputs of known classes
                is turned away too, as in 0.05.
        """
        answers = answers_for(self.network, self._examples(inputs), reject=reject)
        is_single = self.network.head.members is None
        names = [
            (each.classes[0] if is_single else list(each.classes)) if each.classes else None
            for each in answers
        ]
        return names if _is_several(inputs) else names[0]

    def _examples(self, inputs: Any) -> Examples:
        values = list(inputs) if _is_several(inputs) else [inputs]
        takes_text = self.network.kind == "text"
        for value in values:
            if not isinstance(value, str if takes_text else str | os.PathLike | Image):
                wanted = "texts as strings" if takes_text else "images as paths or PIL images"
                raise LayerkeepError(f"This model cannot take a {type(value).__name__}. Give it {wanted}.")
        values = [value if takes_text or isinstance(value, Image) else Path(value) for value in values]
        return Examples(self.network.kind, values, bits=self.network.bits)


def load_model(folder: str | os.PathLike[str], *, version: int | None = None) -> LoadedModel:
    """The current or that version of a folder that `layerkeep learn` made, in eval mode on the CPU.

    ```python
    model = lk.load_model("shop")
    model.predict(["shoe.jpg", "hat.jpg"])  # a class name for each
    ```
    """
    return LoadedModel(load_classifier(ModelFolder(Path(folder).expanduser()).network(version))).eval()


def _is_several(inputs: object) -> bool:
    return isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes)
