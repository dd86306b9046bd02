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
from layerkeep.kinds.body import Body
from layerkeep.kinds.causal_lm import CausalLM
from layerkeep.kinds.classifier import Classifier
from layerkeep.kinds.embedding import Encoder
from layerkeep.kinds.kind import Kind, stock_model, unloaded_weights
from layerkeep.kinds.tagger import Tagger

_BY_LIKELIHOOD: dict[str, type[Kind]] = {"causal-lm": CausalLM, "masked-lm": Tagger}


def kind_of(model: nn.Module, likelihood: str | None = None) -> Kind:
    """That of the first Transformers model in `model`, which may be a user's module or PEFT's.

    The user's word on the likelihood overrules it, and is all that is known of any other model.
    """
    whole = _of_whole(model)
    if whole and likelihood == Encoder.likelihood and Body.lies_in(whole, model):
        return Body(whole)
    if whole and whole.allows(likelihood):
        return whole
    configured = [module for module in model.modules() if getattr(module, "config", None) is not None]
    for module in configured:
        kind = _of_module(module)
        if kind and not kind.has_own_outputs and kind.allows(likelihood):
            return kind
    if likelihood in _BY_LIKELIHOOD:
        return _BY_LIKELIHOOD[likelihood](None)
    unknown = Classifier(configured[0].config if configured else None)
    unknown.is_stock = False
    return unknown


def likelihood_under_a_new_head(model: nn.Module) -> str | None:
    """A new head's outputs are random, so its body's are held. Else the model's kind decides.

    A head is new if the checkpoint lacked it and its biases are still constant, as no trained ones are.
    """
    biases = [value for name, value in unloaded_weights(model).items() if name.endswith("bias")]
    is_new = bool(biases) and all(len(bias.unique()) == 1 < len(bias) or not bias.any() for bias in biases)
    whole = _of_whole(model)
    return Encoder.likelihood if is_new and whole and Body.lies_in(whole, model) else None


def stored_kind(config: Any, architecture: str | None = None) -> Kind | None:
    """That of a Transformers checkpoint. None for one without a head that a kind knows."""
    return _recognised([architecture] if architecture else config.architectures or [], config)


def adapted_kind(config: Any, peft_task: str | None) -> Kind | None:
    """That of a checkpoint under an adapter that brings its head."""
    owners = [kind for kind in _all_kinds() if peft_task and vars(kind).get("peft_task") == peft_task]
    return owners[0](config) if owners else None


def objective_of(
    model: nn.Module, forward: Forward | None = None, likelihood: str | None = None, loss: Loss | None = None
) -> Objective:
    """How `model` is called and its outputs are read, as far as the other arguments leave that open."""
    whole = _of_whole(model) if likelihood == "categorical" and forward is None else None
    if whole and whole.likelihood == "masked-lm":
        likelihood = whole.likelihood  # its classes are the last dimension, and not the second
    kind = kind_of(model, likelihood if isinstance(likelihood, str) else None)
    return Objective(model, kind, forward, likelihood, loss)


def _of_whole(model: nn.Module) -> Kind | None:
    whole = stock_model(model)
    return _of_module(whole) or (Encoder(whole.config) if Encoder.is_one(whole) else None)


def _of_module(module: nn.Module) -> Kind | None:
    config = getattr(module, "config", None)
    # A user's class may be named like one of Transformers'.
    parents = [
        each for each in type(module).__mro__ if config is not None or "transformers" in each.__module__
    ]
    return _recognised([parent.__name__ for parent in parents], config)


def _recognised(architectures: Sequence[str], config: Any) -> Kind | None:
    owners = [kind for kind in _all_kinds() if any(kind.owns(name, config) for name in architectures)]
    # A subclass is a special case of its parent, so it goes first.
    return max(owners, key=lambda kind: len(kind.__mro__))(config) if owners else None


@cache
def _all_kinds() -> list[type[Kind]]:
    files = [importlib.import_module(found.name) for found in pkgutil.iter_modules(__path__, f"{__name__}.")]
    classes = (found for file in files for _, found in inspect.getmembers(file, inspect.isclass))
    return [found for found in dict.fromkeys(classes) if issubclass(found, Kind)]
