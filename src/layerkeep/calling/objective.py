"""From a user's batch to the model's prediction."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from layerkeep.adapters.variants import virtual_tokens
from layerkeep.calling.batches import (
    Batch,
    Entries,
    batch_size,
    count_elements,
    leaves,
    take_rows,
    to_device,
    uncut_shapes,
)
from layerkeep.calling.layout_advice import layout_advice
from layerkeep.calling.likelihoods import FAMILIES, Family
from layerkeep.calling.prediction import Loss, Prediction, output_tensor
from layerkeep.calling.sampling import Sample
from layerkeep.system.errors import LayerkeepError, unknown_choice
from layerkeep.system.out_of_memory import raise_if_out_of_memory
from layerkeep.system.wrappers import unwrap

Forward = Callable[[Any, Batch], Any]

# Measuring holds the outputs several times over, and a language model's are tokens × vocabulary.
_MOST_OUTPUTS = {"cpu": 2**23}
_MOST_OUTPUTS_ON_A_DEVICE = 2**26

_SHAPE_ERRORS = (RuntimeError, IndexError, ValueError, AssertionError)
TARGET_KEYS = ("labels", "label")


class Reading(Protocol):
    """What the model's kind says about its outputs. `kinds.kind.Kind` explains each part."""

    @property
    def likelihood(self) -> str | None: ...
    def arguments(self, model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]: ...
    def outputs(self, result: Any) -> Tensor: ...
    def targets(self, batch: Mapping[str, Any]) -> Any: ...
    def mask(self, batch: Mapping[str, Any]) -> Tensor | None: ...


class Objective:
    """How to call a model on a batch, and what its outputs mean. `kinds.objective_of` makes one."""

    def __init__(
        self,
        model: nn.Module,
        reading: Reading,
        forward: Forward | None = None,
        likelihood: str | None = None,
        loss: Loss | None = None,
    ) -> None:
        if likelihood is not None and likelihood not in FAMILIES:
            raise unknown_choice("likelihood", likelihood, FAMILIES)
        for name, function in (("forward", forward), ("loss", loss)):
            if function is not None and not callable(function):
                raise LayerkeepError(f"{name}= must be a function; got {function!r}.")
        self.model = unwrap(model)
        self.likelihood = likelihood
        """As given, or as inferred at the first prediction that needs it."""
        self._forward, self._loss, self._is_likelihood_given = forward, loss, likelihood is not None
        self._reading = reading
        self._virtual_tokens = virtual_tokens(self.model)
        self._has_unbounded_targets = False

    def survey(self, batches: Iterable[Batch]) -> None:
        """Look at all the targets, so that inferring the likelihood does not hang on the first batch."""
        if self.likelihood is None:
            self._has_unbounded_targets = any(_is_unbounded(_targets_of(batch)) for batch in batches)

    def predict(self, batch: Batch) -> Prediction:
        batch = self._on_device(batch)
        return self._prediction(batch, batch)

    def rows_unchecked(self, batch: Batch) -> Tensor:
        """The scored rows, for a batch on the host that has passed the checks before. No device waits."""
        return self._prediction(self._on_device(batch), batch).rows_unchecked()

    def _on_device(self, batch: Batch) -> Batch:
        return to_device(batch, next(self.model.parameters()).device)

    def _prediction(self, inputs: Batch, batch: Batch) -> Prediction:
        result = self._forward(self.model, inputs) if self._forward else self._call(inputs)
        targets, mask = _targets_of(batch), None
        if isinstance(batch, Mapping):
            mask = self._reading.mask(batch)
            targets = self._reading.targets(batch) if targets is None else targets
        return Prediction(
            result,
            output_tensor if self._forward else self._reading.outputs,
            targets,
            batch_size(batch),
            mask,
            self._loss,
            self._name_likelihood,
            lambda: layout_advice(self.model, batch),
            self._virtual_tokens,
        )

    def predict_rows(self, batch: Batch, rows: Sequence[int]) -> Prediction:
        """For a first call on part of a batch, which fails if its tensors cannot be cut into samples."""
        part = take_rows(batch, rows)
        try:
            return self.predict(part)
        except LayerkeepError:
            raise
        except _SHAPE_ERRORS as error:
            raise_if_out_of_memory(error)
            if not uncut_shapes(batch) and not self._runs_on(batch):
                raise
            advice = layout_advice(self.model, batch)
            raise LayerkeepError(f"The model fails on part of a batch ({error}). {advice}") from error

    def _runs_on(self, batch: Batch) -> bool:
        try:
            with torch.no_grad():
                self.predict(batch)
        except _SHAPE_ERRORS as error:
            raise_if_out_of_memory(error)
            return False
        return True

    def in_small_chunks(self, sample: Sample) -> Sample:
        """The same samples, in chunks whose outputs stay within a fixed size."""
        limit = None
        with sample.ranks.together():
            for chunk in islice(sample, 1):
                rows = range(min(2, len(chunk.indices)))
                few, result = chunk.take(rows).batch, self.predict_rows(chunk.batch, rows).result
                # What a custom loss is given need not be a tensor.
                outputs = [part for part in leaves(result) if isinstance(part, Tensor)]
                if size := max((part.numel() for part in outputs), default=0):
                    room = _MOST_OUTPUTS.get(outputs[0].device.type, _MOST_OUTPUTS_ON_A_DEVICE)
                    limit = room * count_elements(few) // size
        return replace(sample, most_elements=limit)

    def has_likelihood(self, batch: Batch) -> bool:
        """Whether the outputs can be read as a distribution, which a custom loss does not need."""
        if self.likelihood is None:
            with contextlib.suppress(LayerkeepError):
                self._name_likelihood(self.predict(batch))
        return self.likelihood is not None

    @property
    def has_custom_loss(self) -> bool:
        return self._loss is not None

    @property
    def is_likelihood_optional(self) -> bool:
        """With a custom loss and no word on the likelihood, the targets can mean anything."""
        return self.has_custom_loss and not self._is_likelihood_given

    @property
    def family(self) -> Family:
        """The likelihood's, once that is known."""
        return FAMILIES[self.likelihood or ""]

    def _call(self, batch: Batch) -> Any:
        if isinstance(batch, tuple | list) and len(batch) > 2:
            raise LayerkeepError(
                f"A batch has {len(batch)} parts, not (inputs, targets). Pass forward=lambda model, batch: "
                "... to say how the model is called; the second part is taken as the targets."
            )
        inputs = batch[0] if isinstance(batch, tuple | list) else batch
        if not isinstance(inputs, Mapping):
            are_arguments = isinstance(inputs, tuple | list) and not isinstance(inputs, Entries)
            return self.model(*inputs) if are_arguments else self.model(inputs)
        arguments = self._reading.arguments(self.model, inputs)
        try:
            inspect.signature(self.model.forward).bind(**arguments)
        except TypeError as error:
            raise LayerkeepError(
                f"The model cannot be called with the batch's keys {list(arguments)}: {error}. "
                "Pass forward=lambda model, batch: ... to say how it is called."
            ) from error
        return self.model(**arguments)

    def _name_likelihood(self, prediction: Prediction) -> str:
        if self.likelihood is None:
            self.likelihood = self._infer(prediction.outputs, prediction.targets)
        return self.likelihood

    def _infer(self, outputs: Tensor, targets: Any) -> str:
        # A user's module or forward= may make something else of what the model inside it returns.
        declared, is_by_token = self._reading.likelihood, outputs.ndim == 3
        if declared and (is_by_token if declared.endswith("-lm") else not (is_by_token and self._forward)):
            return declared
        if isinstance(targets, list):
            # They may be strings, or a dict for each sample.
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                targets = torch.as_tensor(targets)
        described = "no targets"
        if isinstance(targets, Tensor):
            described = f"{targets.dtype} targets of shape {tuple(targets.shape)}"
            is_unbounded = self._has_unbounded_targets or _is_unbounded(targets)
            if targets.numel() != outputs.numel():
                if not targets.is_floating_point() and outputs.ndim != 3:
                    return "categorical"
            elif targets.is_floating_point() and is_unbounded:
                return "gaussian"
            elif targets.dtype == torch.bool or (
                not targets.is_floating_point() and not is_unbounded and outputs[0].numel() == 1
            ):
                return "bernoulli"
        raise LayerkeepError(
            f"The likelihood is ambiguous for outputs of shape {tuple(outputs.shape)} and {described}. "
            f"Pass likelihood= one of: {', '.join(FAMILIES)}."
        )


def _targets_of(batch: Batch) -> Any:
    if isinstance(batch, Mapping):
        return next((batch[key] for key in TARGET_KEYS if key in batch), None)
    return batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None


def _is_unbounded(targets: Any) -> bool:
    return isinstance(targets, Tensor) and not bool(((targets >= 0) & (targets <= 1)).all())
