"""Matching a tuned model's tensors with its base's, and refusing models that do not belong together."""

from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from layerkeep.adapters.merging import UNQUANTISED, quantised, without_adapter
from layerkeep.adapters.names import is_adapted_weight, plain_name
from layerkeep.adapters.variants import inner_model, is_peft, is_wrapped
from layerkeep.calling.measuring import same_random_numbers
from layerkeep.kinds import kind_of
from layerkeep.system.computed import make_real, same_values
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.model_copies import share_weights, sharing_copy
from layerkeep.system.wrappers import named_modules, unwrap

_COMPARED_WEIGHTS = 2**16  # of each matrix
# Weights from two different initialisations have a cosine near 0, and a tuning's is usually above 0.9.
_LEAST_COSINE = 0.1
_MOST_PADDING = 0.1  # of a vocabulary

SAME_BASE = "Give the model that it was fine-tuned from as the base."

_written_over: WeakSet[nn.Module] = WeakSet()


def checked_model(role: str, model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise LayerkeepError(
            f"{role} is a {type(model).__name__}, not a torch.nn.Module. Load the model first, or give its "
            "folder to the layerkeep command."
        )
    named_modules(model)  # refuses a sharded one
    if inner_model(unwrap(model)) in _written_over:
        raise LayerkeepError(f"A merge with in_place=True wrote over the weights of {role}. Load it again.")
    return unwrap(model)


def note_written_over(model: nn.Module) -> None:
    """It is refused from now on, since an audit against it would find next to no drift."""
    _written_over.add(inner_model(unwrap(model)))


def float_tensors(model: nn.Module, with_aliases: bool = False) -> dict[str, Tensor]:
    """The parameters and stored buffers themselves. A tied one comes under its first name."""
    found, seen = {}, set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and id(tensor) not in seen:
            found[name] = tensor
            if not with_aliases:
                seen.add(id(tensor))
    return found


def checked_base(base: Any, tuned: nn.Module) -> nn.Module:
    """A copy of the base as it was. PEFT puts its adapters into the very model that it is given."""
    base = checked_model("base", base)
    if is_peft(base) and (is_wrapped(base) or share_weights(base, tuned)):
        base = without_adapter(base)
    return _without_padding_tokens(sharing_copy(base), tuned)


def _without_padding_tokens(base: Any, tuned: Any) -> nn.Module:
    """`resize_token_embeddings(len(tokenizer))` cuts off a language model's spare rows. The base follows."""
    if all(kind.writes_text and kind.content != "audio" for kind in map(kind_of, (base, tuned))):
        before, after = (len(model.get_input_embeddings().weight) for model in (base, tuned))
        if (1 - _MOST_PADDING) * before <= after < before:
            ends = base.get_input_embeddings(), base.get_output_embeddings()
            make_real(base, [end.weight for end in ends if end is not None])
            with same_random_numbers(base):
                base.resize_token_embeddings(after, mean_resizing=False)
    return base  # type: ignore[no-any-return]


def base_tensors(base: nn.Module, tuned: nn.Module) -> dict[str, Tensor]:
    """By the tuned model's plain names."""
    tensors = float_tensors(base, with_aliases=True)
    found = {plain_name(name): tensor.detach() for name, tensor in tensors.items()}
    body = getattr(tuned, "base_model_prefix", "")
    if body and getattr(base, "base_model", None) is base and hasattr(tuned, body):
        return {f"{body}.{name}": tensor for name, tensor in found.items()}  # an encoder without a head
    return found


def moved_under_adapter(base: nn.Module, tuned: nn.Module) -> str | None:
    """A weight under the tuned model's adapter that is not the base's, as after PiSSA's initialisation."""
    earlier = base_tensors(base, tuned)
    for name, after in float_tensors(tuned).items():
        before = earlier.get(plain_name(name)) if is_adapted_weight(name) else None
        if before is not None and before.shape == after.shape and not same_values(before, after):
            return plain_name(name)
    return None


def require_same_quantised(role: str, one: nn.Module, other: nn.Module) -> None:
    """A change in packed weights can be neither measured by layer, nor solved, nor averaged."""
    before, after = (
        {plain_name(name): own for name, own in quantised(model).items()} for model in (one, other)
    )
    for name in sorted(before.keys() | after.keys()):
        if name not in before or name not in after or not same_values(before[name].data, after[name].data):
            raise LayerkeepError(f"The quantised weight {name} is not the same in {role}. {UNQUANTISED}")


def has_grown(before: Tensor, after: Tensor) -> bool:
    """Whether rows were added, as for new classes or tokens."""
    is_alike = before.ndim == after.ndim and before.shape[1:] == after.shape[1:]
    return is_alike and before.ndim > 0 and len(after) > len(before)


def misfit(role: str, name: str, before: Tensor | None, after: Tensor) -> LayerkeepError:
    found = "lacks it" if before is None else f"has the shape {tuple(before.shape)}"
    return LayerkeepError(
        f"The models do not belong together: {role} has {name} of shape {tuple(after.shape)}, and the base "
        f"{found}. {SAME_BASE}"
    )


def are_related(pairs: Iterable[tuple[Tensor, Tensor]]) -> bool:
    """Whether the later weight matrices still point the way that the earlier ones do."""
    total, count = 0.0, 0
    for before, after in pairs:
        if before.ndim > 1:
            size = min(before.numel(), _COMPARED_WEIGHTS)
            one, other = (part.detach().flatten()[:size].float().cpu() for part in (before, after))
            if lengths := (one.norm() * other.norm()).item():
                total, count = total + size * one.dot(other).item() / lengths, count + size
    return not count or total / count >= _LEAST_COSINE


def require_related(role: str, before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> None:
    for name, tensor in after.items():
        is_weight = isinstance(tensor, nn.Parameter) and tensor.numel()  # a buffer may be a mask
        if is_weight and not all(end.isfinite() for end in torch.aminmax(tensor.detach())):
            raise LayerkeepError(f"In {role}, {name} is NaN or infinite. Give an earlier checkpoint.")
    if not are_related((before[name], tensor) for name, tensor in after.items() if name in before):
        raise LayerkeepError(
            f"The models do not belong together: {role} has the base's architecture, but unrelated weights. "
            f"{SAME_BASE}"
        )
