"""Classifiers, regressors and reward models, with one answer for each sample. Any unknown model is one."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from layerkeep.calling.batches import Batch
from layerkeep.calling.measuring import measuring
from layerkeep.calling.objective import TARGET_KEYS, Objective
from layerkeep.kinds.kind import Kind
from layerkeep.system.errors import warn
from layerkeep.system.sharding.gathering import gathering

_LEAST_SPREAD_OF_TRAINED_LOGITS = 0.5
_BY_PROBLEM_TYPE = {
    "regression": "gaussian",
    "single_label_classification": "categorical",
    "multi_label_classification": "bernoulli",
}


class Classifier(Kind):
    name = "classifier"
    endings = tuple(f"For{content}Classification" for content in ("Sequence", "Image", "Audio", "Video"))
    peft_task = "SEQ_CLS"
    has_classes = True
    label_keys = (*TARGET_KEYS, "margin")  # a reward model's
    is_stock = True
    """False for a module of the user's, whose head the configuration does not describe."""

    def auto_class(self, content: str) -> str:
        return (
            "AutoModelForSequenceClassification" if content == "text" else "AutoModelForImageClassification"
        )

    @property
    def likelihood(self) -> str | None:
        return _BY_PROBLEM_TYPE.get(getattr(self.config, "problem_type", None) or "")

    def may_be_logits(self, outputs: Tensor) -> bool:
        """A module that gives as many values as its encoder does may well have no head."""
        return bool(outputs.shape[1] != getattr(self.config, "hidden_size", None))

    def held(self, model: nn.Module, batches: Iterable[Batch]) -> list[Batch]:
        """With their labels, which tell the likelihood."""
        return [
            self.arguments(model, each) | {key: each[key] for key in TARGET_KEYS if key in each}
            if isinstance(each, Mapping)
            else each
            for each in batches
        ]

    def usual_likelihood(self, outputs: Tensor, targets: Any) -> str | None:
        """As Transformers chooses its loss."""
        if not self.is_stock or outputs.ndim != 2 or outputs.shape[1] != self.config.num_labels:
            return None
        if outputs.shape[1] == 1:
            return "gaussian"
        return "bernoulli" if getattr(targets, "shape", None) == outputs.shape else "categorical"

    def stand_in(
        self, model: nn.Module, tokenizer: Any, samples: int, seed: int, new: Iterable[Batch] | None = None
    ) -> Iterable[Batch]:
        return checked_head(self, model, super().stand_in(model, tokenizer, samples, seed, new))


def checked_head(kind: Kind, model: nn.Module, made: Iterable[Batch]) -> Iterable[Batch]:
    """Warns if the head is as undecided on the stand-ins `made` as a new one is."""
    with measuring(model), gathering(model), torch.no_grad():
        logits = Objective(model, kind).predict(next(iter(made))).outputs.float()
    if logits.shape[-1] > 1 and logits.std(-1).mean() < _LEAST_SPREAD_OF_TRAINED_LOGITS:
        warn(
            f"The {kind.name} is undecided on the new inputs, as one with a new head is. Holding it to those "
            "outputs keeps nothing of worth, and slows its learning. If the head is new, pass "
            'likelihood="cosine", which holds the body under it instead.'
        )
    return made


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
