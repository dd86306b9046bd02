"""From a user's batch to the model's prediction."""

import contextlib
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
    is_column,
    leaves,
    take_rows,
    to_device,
    uncut_shapes,
)
from layerkeep.calling.layout_advice import layout_advice
from layerkeep.calling.likelihoods import AND, FAMILIES, Family, check_likelihood, family_of
from layerkeep.calling.outputs import aligned, all_outputs, are_unit_vectors
from layerkeep.calling.prediction import Loss, Prediction, output_tensor
from layerkeep.calling.sampling import Sample
from layerkeep.system.errors import LayerkeepError, warn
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
    @property
    def has_own_outputs(self) -> bool: ...
    @property
    def reads_labels(self) -> bool: ...
    def usual_likelihood(self, outputs: Tensor, targets: Any) -> str | None: ...
    def may_be_logits(self, outputs: Tensor) -> bool: ...
    def is_incomplete(self, batch: Batch) -> bool: ...
    def completed(self, model: nn.Module, batch: Batch) -> Batch: ...
    def arguments(self, model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]: ...
    def call(self, model: nn.Module, arguments: dict[str, Any]) -> Any: ...
    def outputs(self, result: Any) -> Tensor | Sequence[Tensor]: ...
    def without_padding(self, outputs: Tensor, batch: Mapping[str, Any]) -> Tensor: ...
    def at_positions(self, by_position: Tensor, outputs: Tensor) -> Tensor: ...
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
        if likelihood is not None:
            check_likelihood(likelihood)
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
        self._widths: list[int] = []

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
            # forward= may put a head of its own on a model that has no use for labels.
            reads = self._reading.reads_labels or (self._forward and self._reading.has_own_outputs)
            if not self._loss and (not reads or _are_annotations(targets)):
                targets = None
            targets = self._reading.targets(batch) if targets is None else targets
        return Prediction(
            result,
            lambda returned: self._outputs(returned, inputs),
            targets,
            batch_size(batch),
            mask,
            self._loss,
            self._name_likelihood,
            lambda: layout_advice(self.model, batch),
            self._virtual_tokens,
            self._reading.at_positions,
        )

    @property
    def has_forward(self) -> bool:
        """Then the model is called as the user says, so its batches are not rearranged."""
        return self._forward is not None

    @property
    def _kind_knows_outputs(self) -> bool:
        return self._reading.has_own_outputs and not self._forward

    def _outputs(self, result: Any, batch: Batch) -> list[Tensor]:
        found: Tensor | Sequence[Tensor]
        if self._kind_knows_outputs:
            found = self._reading.outputs(result)
        else:
            found = all_outputs(result) if AND in (self.likelihood or "") else output_tensor(result)
        if isinstance(found, Tensor):
            by_key = batch if isinstance(batch, Mapping) else {}
            return [self._reading.without_padding(found, by_key) if self._kind_knows_outputs else found]
        parts = aligned(found, self.likelihood or self._reading.likelihood or "")
        self._widths = [part.shape[-1] for part in parts]
        return parts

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
        """The same samples, ready for the model, in chunks whose outputs stay within a fixed size."""
        limit = None
        with sample.ranks.together():
            if not self._forward and any(
                self._reading.is_incomplete(each.batch) for each in islice(sample, 1)
            ):
                with torch.no_grad():
                    sample = sample.mapped(self._completed)
            for chunk in islice(sample, 1):
                rows = range(min(2, len(chunk.indices)))
                few, result = chunk.take(rows).batch, self.predict_rows(chunk.batch, rows).result
                self._check_all_count(result, len(rows))
                # What a custom loss is given need not be a tensor.
                outputs = [part for part in leaves(result) if isinstance(part, Tensor)]
                if size := max((part.numel() for part in outputs), default=0):
                    room = _MOST_OUTPUTS.get(outputs[0].device.type, _MOST_OUTPUTS_ON_A_DEVICE)
                    limit = room * count_elements(few) // size
        return replace(sample, most_elements=limit)

    def _completed(self, batch: Batch) -> Batch:
        return self._reading.completed(self.model, batch) if self._reading.is_incomplete(batch) else batch

    def _check_all_count(self, result: Any, size: int) -> None:
        count = sum(len(part) == size for part in all_outputs(result))
        if count > 1 and not (self._loss or self._kind_knows_outputs or AND in (self.likelihood or "")):
            remedy = (
                f"Name one likelihood for each, as in {AND.join(['categorical'] * count)!r}, or pass "
                "forward= that returns only what counts."
            )
            if not (self._is_likelihood_given or self._reading.likelihood):
                raise LayerkeepError(f"The model gives {count} outputs, whose meaning is unknown. {remedy}")
            warn(f"The model gives {count} outputs, and a change in all but one goes unseen. {remedy}")

    def assume_logits(self, prediction: Prediction) -> None:
        """Where nothing tells the likelihood: a row for each sample, unless it looks like an embedding."""
        outputs = prediction.outputs
        if outputs.ndim == 2 and not are_unit_vectors(outputs) and self._reading.may_be_logits(outputs):
            self.likelihood = "categorical"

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
        """The likelihood's, once that is known. Several outputs are cut as in the last prediction."""
        return family_of(self.likelihood or "", self._widths)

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
        return self._reading.call(self.model, self._reading.arguments(self.model, inputs))

    def _name_likelihood(self, prediction: Prediction) -> str:
        if self.likelihood is None:
            self.likelihood = self._infer(prediction.outputs, prediction.targets)
        return self.likelihood

    def _infer(self, outputs: Tensor, targets: Any) -> str:
        # A user's module or forward= may make something else of what the model inside it returns.
        declared, is_by_token = self._reading.likelihood, outputs.ndim == 3
        if self._forward and self._reading.has_own_outputs:
            declared = None
        if declared and (is_by_token if declared.endswith("-lm") else not (is_by_token and self._forward)):
            return declared
        if are_unit_vectors(outputs) and getattr(targets, "shape", None) != outputs.shape:
            raise LayerkeepError(
                "The outputs are vectors of length 1, and so no logits. For an embedding, pass "
                "likelihood='cosine'."
            )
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
        if not (self._forward or self._loss) and (usual := self._reading.usual_likelihood(outputs, targets)):
            return usual
        raise LayerkeepError(
            f"The likelihood is ambiguous for outputs of shape {tuple(outputs.shape)} and {described}. "
            f"Pass likelihood= one of: {', '.join(FAMILIES)}."
        )


def _targets_of(batch: Batch) -> Any:
    if isinstance(batch, Mapping):
        return next((batch[key] for key in TARGET_KEYS if key in batch), None)
    is_pair = isinstance(batch, tuple | list) and len(batch) > 1 and not is_column(batch)
    return batch[1] if is_pair else None


def _are_annotations(targets: Any) -> bool:
    """A mapping for each sample, such as a detector's objects, which no likelihood takes as targets."""
    return isinstance(targets, list) and bool(targets) and isinstance(targets[0], Mapping)


def _is_unbounded(targets: Any) -> bool:
    return isinstance(targets, Tensor) and not bool(((targets >= 0) & (targets <= 1)).all())
