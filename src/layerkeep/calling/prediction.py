"""A model's outputs on one batch, read as a distribution over the targets."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from layerkeep.calling.likelihoods import AND, Family, Uniforms, family_of
from layerkeep.calling.reference import keyed_uniforms
from layerkeep.system.devices import sent_to
from layerkeep.system.errors import LayerkeepError, NotFiniteError
from layerkeep.system.out_of_memory import raise_if_out_of_memory

IGNORED_LABEL = -100
_MOST_SIGNS_DRAWN = 1024

Loss = Callable[[Any, Any], Tensor]


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half precision underflows when squared, so sums are kept in at least float32."""
    return dtype if dtype.itemsize >= 4 and (dtype.is_floating_point or dtype.is_complex) else torch.float32


def output_tensor(result: Any) -> Tensor:
    """The logits or values among what a model returned."""
    if isinstance(result, Mapping):
        result = result.get("logits", result)
    elif isinstance(result, tuple | list) and result and not hasattr(result, "logits"):
        result = next((part for part in result if isinstance(part, Tensor) and part.ndim > 0), result)
    result = getattr(result, "logits", result)
    if not isinstance(result, Tensor) or not result.is_floating_point() or result.ndim == 0:
        raise LayerkeepError(
            f"The model returned a {type(result).__name__} without logits for each sample. "
            "Pass forward=lambda model, batch: ... that returns the logits or predicted values."
        )
    return result


class Scored(NamedTuple):
    """One row for each sample or scored token, with its target and the sample that owns it."""

    rows: Tensor
    targets: Tensor | None
    owners: Tensor


@dataclass
class Prediction:
    result: Any
    """What the model returned."""
    choose_outputs: Callable[[Any], Sequence[Tensor]]
    """Gives one tensor, or several that are `aligned`."""
    targets: Any
    size: int
    attention_mask: Tensor | None
    custom_loss: Loss | None
    name_likelihood: Callable[["Prediction"], str]
    layout_advice: Callable[[], str]
    virtual_tokens: int
    at_positions: Callable[[Tensor, Tensor], Tensor]
    """Takes targets or a mask from the positions of the inputs to those of the outputs."""

    @cached_property
    def parts(self) -> Sequence[Tensor]:
        return self.choose_outputs(self.result)

    @cached_property
    def outputs(self) -> Tensor:
        outputs = self.parts[0] if len(self.parts) == 1 else torch.cat(list(self.parts), -1)
        if len(outputs) != self.size:
            raise LayerkeepError(
                f"The model returned shape {tuple(outputs.shape)} for {self.size} samples. "
                "Pass forward= that returns outputs with the samples along the first dimension. "
                + self.layout_advice()
            )
        return outputs

    @cached_property
    def likelihood(self) -> str:
        return self.name_likelihood(self)

    @property
    def family(self) -> Family:
        return family_of(self.likelihood, [part.shape[-1] for part in self.parts])

    @property
    def units(self) -> int:
        """What a mean divides by: the samples, or the scored tokens."""
        return self.size if self.custom_loss else len(self.scored.rows)

    @cached_property
    def scored(self) -> Scored:
        outputs = self.outputs.to(working_dtype(self.outputs.dtype))
        targets, mask = self.targets, self._fitted(self.attention_mask)
        if self._has_vectors:
            return _score_vectors(outputs, mask)
        if targets is not None:
            try:
                targets = torch.as_tensor(targets, device=outputs.device)
            except (TypeError, ValueError, RuntimeError) as error:
                raise_if_out_of_memory(error)
                raise LayerkeepError(f"The targets are not numbers ({error}). Give a tensor.") from error
        if self.likelihood in ("bernoulli", "gaussian"):
            return _score_values(outputs, targets, self.likelihood)
        if self.likelihood != "categorical":
            outputs = self._of_real_tokens(outputs, mask if targets is None else targets)
        return _score_classes(outputs, self._fitted(targets), self.likelihood, mask)

    @property
    def _has_vectors(self) -> bool:
        """An embedding, or several outputs. Neither has targets."""
        return self.likelihood == "cosine" or AND in self.likelihood

    def _fitted(self, by_position: Tensor | None) -> Tensor | None:
        return None if by_position is None else self.at_positions(by_position, self.outputs)

    def rows_unchecked(self) -> Tensor:
        """As `scored.rows`, chosen where the targets and the mask are: on the host."""
        outputs, mask = self.outputs.to(working_dtype(self.outputs.dtype)), self._fitted(self.attention_mask)
        if self.likelihood in ("bernoulli", "gaussian"):
            return outputs.reshape(len(outputs), -1)
        has_targets = self.targets is not None and not self._has_vectors
        targets = self._fitted(torch.as_tensor(self.targets, device="cpu")) if has_targets else None
        if self._has_vectors:
            logits = outputs
        elif self.likelihood == "categorical":
            logits = outputs.movedim(1, -1)
        else:
            logits = self._of_real_tokens(outputs, mask if targets is None else targets)
        keep = torch.ones(logits.shape[:-1], dtype=torch.bool, device="cpu")
        if targets is not None and targets.numel() == keep.numel():
            keep = targets.reshape(keep.shape) != IGNORED_LABEL
        keep = _attended(keep, self.likelihood, None if mask is None else mask.cpu())
        places = torch.from_numpy(np.flatnonzero(keep.numpy()))
        return logits.flatten(0, -2).index_select(0, sent_to(places, logits.device))

    def _of_real_tokens(self, logits: Tensor, by_token: Tensor | None) -> Tensor:
        if by_token is None or by_token.ndim != 2 or logits.ndim != 3 or logits.shape[1] <= by_token.shape[1]:
            return logits
        if logits.shape[1] != by_token.shape[1] + self.virtual_tokens:
            raise LayerkeepError(
                f"Outputs of shape {tuple(logits.shape)} do not fit a batch of {by_token.shape[1]} tokens a "
                "sample. If the model adds virtual tokens, such as a learned prompt, pass forward= that "
                "returns the logits of the real tokens only."
            )
        return logits[:, self.virtual_tokens :]

    def losses(self) -> Tensor:
        """One loss for each sample, summed over its scored tokens."""
        if self.custom_loss:
            losses = self.custom_loss(self.result, self.targets)
            if not isinstance(losses, Tensor) or losses.numel() != self.size:
                raise LayerkeepError(
                    f"loss= must return one loss for each of the {self.size} samples. "
                    "Use reduction='none', and sum over all but the first dimension."
                )
            losses = losses.reshape(self.size)
        else:
            rows, targets, owners = self.scored
            if targets is None:
                raise LayerkeepError(
                    "The loss needs targets. Give batches as (inputs, targets) or as mappings with 'labels'."
                )
            losses = rows.new_zeros(self.size).index_add(0, owners, self.family.loss(rows, targets))
        _refuse_non_finite(losses, "loss")
        return losses

    def uniforms(self, seed: int, indices: NDArray[np.int64]) -> Uniforms:
        return keyed_uniforms(self.scored.rows, self.scored.owners.cpu().numpy(), seed, indices)

    def signs(self, seed: int, indices: NDArray[np.int64]) -> Callable[[slice], Tensor]:
        """Gives uncorrelated signs in the shape of a run of the scored rows, keyed as `uniforms` are.

        A wide row's signs are all products of two short lists, so that few numbers are drawn.
        """
        rows, uniforms = self.scored.rows, self.uniforms(seed, indices)
        width = rows.shape[1]
        side = math.isqrt(width - 1) + 1
        drawn = (uniforms(width if width <= _MOST_SIGNS_DRAWN else 2 * side) < 0.5).to(rows.dtype) * 2 - 1
        if width <= _MOST_SIGNS_DRAWN:
            return drawn.__getitem__
        return lambda run: (drawn[run, :side, None] * drawn[run, None, side:]).flatten(1)[:, :width]


def _score_values(outputs: Tensor, targets: Tensor | None, likelihood: str) -> Scored:
    rows = outputs.reshape(len(outputs), -1)
    _refuse_non_finite(rows, "output")
    if targets is not None:
        if targets.numel() != rows.numel():
            raise _shape_mismatch(outputs, targets, likelihood)
        targets = targets.reshape(rows.shape).to(rows.dtype)
        _refuse_non_finite(targets, "target")
        if likelihood == "bernoulli" and ((targets < 0) | (targets > 1)).any():
            raise LayerkeepError(
                "A target lies outside 0 to 1. Correct it, or pass likelihood='gaussian' for regression."
            )
    return Scored(rows, targets, torch.arange(len(rows), device=rows.device))


def _score_vectors(outputs: Tensor, mask: Tensor | None) -> Scored:
    if outputs.ndim < 2:
        raise LayerkeepError(
            f"Outputs of shape {tuple(outputs.shape)} hold no vectors. Correct the likelihood."
        )
    keep = torch.ones(outputs.shape[:-1], dtype=torch.bool, device=outputs.device)
    keep = mask.to(keep) if mask is not None and mask.shape == keep.shape else keep
    rows = outputs.flatten(0, -2).index_select(0, keep.flatten().nonzero()[:, 0])
    _refuse_non_finite(rows, "output")
    return Scored(rows, None, keep.nonzero()[:, 0])


def _score_classes(outputs: Tensor, targets: Tensor | None, likelihood: str, mask: Tensor | None) -> Scored:
    if outputs.ndim < (2 if likelihood == "categorical" else 3) or outputs[0].numel() < 2:
        raise LayerkeepError(
            f"Outputs of shape {tuple(outputs.shape)} do not fit likelihood={likelihood!r}. "
            "For a single output, pass likelihood='bernoulli' or 'gaussian'."
        )
    logits = outputs
    is_soft = targets is not None and targets.is_floating_point() and targets.shape == outputs.shape
    if likelihood == "categorical":
        # As in cross_entropy, the classes are the second dimension.
        logits = outputs.movedim(1, -1)
        targets = targets.movedim(1, -1).to(logits.dtype) if targets is not None and is_soft else targets
    keep = torch.ones(logits.shape[:-1], dtype=torch.bool, device=logits.device)
    if targets is not None and not is_soft:
        if targets.numel() != keep.numel() or (targets != targets.long()).any():
            raise _shape_mismatch(outputs, targets, likelihood)
        targets = targets.reshape(keep.shape).long()
        keep = targets != IGNORED_LABEL
    keep = _attended(keep, likelihood, mask)
    if likelihood == "causal-lm" and targets is not None:
        targets = targets.roll(-1, 1)

    rows = logits
    if keep.ndim > 1 or not keep.all():
        rows = logits.flatten(0, -2).index_select(0, keep.flatten().nonzero()[:, 0])
    # A class may be masked with -inf, so only the largest logit has to be finite.
    _refuse_non_finite(rows.detach().amax(-1), "output")
    if targets is not None:
        targets = targets[keep]
        _refuse_non_finite(targets, "target")
        outside = targets[(targets < 0) | (targets >= rows.shape[1])]
        if len(outside):
            raise LayerkeepError(
                f"The label {outside[0].item()} is out of range for a model with {rows.shape[1]} outputs. "
                f"Number the classes from 0 to {rows.shape[1] - 1}, or select the right head with forward=."
            )
    return Scored(rows, targets, keep.nonzero()[:, 0])


def _attended(keep: Tensor, likelihood: str, mask: Tensor | None) -> Tensor:
    """From the positions that have a target to those whose logits are scored."""
    attended = (
        mask.bool() if likelihood != "categorical" and mask is not None and mask.shape == keep.shape else None
    )
    if attended is not None:
        keep = keep & attended
    if likelihood != "causal-lm":
        return keep
    # The targets are shifted and not the logits, whose gradient would then be copied once more.
    return F.pad(keep[:, 1:] if attended is None else keep[:, 1:] & attended[:, :-1], (0, 1))


def _shape_mismatch(outputs: Tensor, targets: Tensor, likelihood: str) -> LayerkeepError:
    return LayerkeepError(
        f"Targets of shape {tuple(targets.shape)} and type {targets.dtype} do not fit outputs of shape "
        f"{tuple(outputs.shape)} under likelihood={likelihood!r}. Correct the targets or the likelihood."
    )


def _refuse_non_finite(values: Tensor, what: str) -> None:
    if not values.isfinite().all():
        raise NotFiniteError(
            f"A sample's {what} is NaN or infinite. Remove or repair that sample, and check that the "
            "model's weights are finite."
        )
