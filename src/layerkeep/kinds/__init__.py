"""One file for each kind of model. Nothing outside this folder asks what a model is."""

import importlib
import inspect
import pkgutil
from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import nn

from layerkeep.calling.objective import Forward, Objective
from layerkeep.calling.prediction import Loss
from layerkeep.kinds.causal_lm import CausalLM
from layerkeep.kinds.classifier import Classifier
from layerkeep.kinds.kind import Kind
from layerkeep.kinds.tagger import Tagger

_BY_LIKELIHOOD: dict[str, type[Kind]] = {"causal-lm": CausalLM, "masked-lm": Tagger}


def kind_of(model: nn.Module, likelihood: str | None = None) -> Kind:
    """That of the first Transformers model in `model`, which may be a user's module or PEFT's.

    The user's word on the likelihood overrules it, and is all that is known of any other model.
    """
    configured = [module for module in model.modules() if getattr(module, "config", None) is not None]
    for module in configured:
        kind = _recognised([parent.__name__ for parent in type(module).__mro__], module.config)
        if kind and likelihood in (None, kind.likelihood or likelihood):
            return kind
    if likelihood in _BY_LIKELIHOOD:
        return _BY_LIKELIHOOD[likelihood](None)
    return Classifier(configured[0].config if configured else None)


def stored_kind(config: Any) -> Kind | None:
    """That of a Transformers checkpoint. None for one without a head that a kind knows."""
    return _recognised(config.architectures or [], config)


def objective_of(
    model: nn.Module, forward: Forward | None = None, likelihood: str | None = None, loss: Loss | None = None
) -> Objective:
    """How `model` is called and its outputs are read, as far as the other arguments leave that open."""
    kind = kind_of(model, likelihood if isinstance(likelihood, str) else None)
    return Objective(model, kind, forward, likelihood, loss)


def _recognised(architectures: Sequence[str], config: Any) -> Kind | None:
    owners = [kind for kind in _all_kinds() if any(kind.owns(name, config) for name in architectures)]
    # A subclass is a special case of its parent, so it goes first.
    return max(owners, key=lambda kind: len(kind.__mro__))(config) if owners else None


@cache
def _all_kinds() -> list[type[Kind]]:
    files = [importlib.import_module(found.name) for found in pkgutil.iter_modules(__path__, f"{__name__}.")]
    classes = (found for file in files for _, found in inspect.getmembers(file, inspect.isclass))
    return [found for found in dict.fromkeys(classes) if issubclass(found, Kind)]
