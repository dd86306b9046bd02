"""Classifiers and regressors, with one answer for each sample. A model that no kind knows counts as one."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from layerkeep.kinds.kind import Kind

_BY_PROBLEM_TYPE = {
    "regression": "gaussian",
    "single_label_classification": "categorical",
    "multi_label_classification": "bernoulli",
}


class Classifier(Kind):
    name = "classifier"
    endings = tuple(f"For{content}Classification" for content in ("Sequence", "Image", "Audio", "Video"))

    def auto_class(self, content: str) -> str:
        return (
            "AutoModelForSequenceClassification" if content == "text" else "AutoModelForImageClassification"
        )

    @property
    def likelihood(self) -> str | None:
        return _BY_PROBLEM_TYPE.get(getattr(self.config, "problem_type", None) or "")


def class_names(model: Any) -> list[str] | None:
    """What a Transformers, timm or `layerkeep learn` classifier calls its outputs, if anything."""
    labels = getattr(getattr(model, "config", None), "id2label", None) or {}
    names = [str(name) for _, name in sorted(labels.items())]
    if names and names != [f"LABEL_{number}" for number in range(len(names))]:
        return names
    others = getattr(model, "pretrained_cfg", {}).get("label_names") or getattr(model, "classes", None)
    return [str(name) for name in others] if isinstance(others, list) else None


def name_classes(model: Any, names: list[str]) -> None:
    if hasattr(getattr(model, "config", None), "id2label"):
        model.config.id2label = dict(enumerate(names))
        model.config.label2id = {name: number for number, name in enumerate(names)}
        model.num_labels = len(names)
    elif isinstance(getattr(model, "pretrained_cfg", None), Mapping):
        model.num_classes = len(names)
        model.pretrained_cfg = {**model.pretrained_cfg, "num_classes": len(names), "label_names": names}


def head_path(model: Any) -> str | None:
    """Of the linear layer that gives the classes' logits, if the model ends in one."""
    with_weights = {
        part: path for path, part in model.named_modules() if list(part.parameters(recurse=False))
    }
    head = model.get_classifier() if hasattr(model, "get_classifier") else list(with_weights)[-1]
    return with_weights.get(head) if isinstance(head, nn.Linear) else None
