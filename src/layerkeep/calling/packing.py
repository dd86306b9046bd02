"""Passages as one row of tokens, without padding, in which an opening that they share is computed once.

A system prompt is often longer than the question and the answer that follow it.
"""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from layerkeep.adapters.variants import inner_model
from layerkeep.calling.prediction import IGNORED_LABEL, working_dtype
from layerkeep.system.devices import sent_to
from layerkeep.system.errors import NotFiniteError

TokensAndLabels: TypeAlias = tuple[list[int], list[int]]

_MOST_TOKENS = 1024  # of a row, whose mask and attention cost the square of this
_ATTENTION = {"full_attention", "sliding_attention"}
_NEEDED_ARGUMENTS = {"position_ids", "logits_to_keep"}


def attention_span(model: Any) -> float:
    """How many tokens see each other under any mask and positions that are given. 0 for a model that has
    other ways between tokens, such as a recurrent state, or whose code is not that of Transformers."""
    inner = inner_model(model)
    forward, config = type(inner).forward, getattr(inner, "config", None)
    arguments = inspect.signature(forward).parameters.keys()
    is_plain = (
        forward.__module__.startswith("transformers.")
        and config is not None
        and inner.is_backend_compatible()
        and config._attn_implementation in ("sdpa", "eager")
        and config.get_text_config() is config
        and set(getattr(config, "layer_types", None) or ()) <= _ATTENTION
        and arguments >= _NEEDED_ARGUMENTS
        and "encoder_hidden_states" not in arguments  # BERT and its kin have positions and masks of their own
        and not any(isinstance(module, nn.Conv1d) for module in inner.modules())
        and all(map(_ignores_the_sequence, getattr(model, "peft_config", {}).values()))
    )
    return (getattr(config, "sliding_window", None) or math.inf) if is_plain else 0


class PackedRow:
    """A tree of tokens, each of which sees only those on its own way from a root."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, int], int] = {}
        """Of each token, by its parent's place and itself."""
        self._scored: list[int] = []

    def size_with(self, tokens: Sequence[int]) -> int:
        """At most that many tokens would be run, or scored."""
        parent, shared = -1, 0
        while shared < len(tokens) and (parent := self._places.get((parent, tokens[shared]), -1)) >= 0:
            shared += 1
        return max(len(self._places) - shared, len(self._scored)) + len(tokens)

    def add(self, tokens: Sequence[int], labels: Sequence[int]) -> None:
        """A label is that of its own token, as Transformers has it."""
        parent = -1
        for token, label in zip(tokens[:-1], labels[1:], strict=True):
            parent = self._places.setdefault((parent, token), len(self._places))
            if label != IGNORED_LABEL:
                self._scored.append(parent)

    def logits(self, model: Any) -> Tensor:
        """Only at the scored positions, in the order in which they were added."""
        sees = np.eye(len(self._places), dtype=bool)
        for (parent, _), place in self._places.items():
            if parent >= 0:
                sees[place] |= sees[parent]
        weight, device = model.get_input_embeddings().weight, input_device(model)

        def sent(values: Any) -> Tensor:
            return sent_to(torch.as_tensor(values, device="cpu"), device)

        dtype = weight.dtype if weight.is_floating_point() else model.dtype
        logits: Tensor = model(
            input_ids=sent([[token for _, token in self._places]]),
            attention_mask=sent(~sees[None, None]).to(dtype) * torch.finfo(dtype).min,
            position_ids=sent(sees.sum(1)[None] - 1),
            logits_to_keep=self._scored,  # device_map would move a tensor to the first device, not the last
            use_cache=False,
        ).logits[0]
        return logits.to(working_dtype(logits.dtype))

    def finite_logits(self, model: Any) -> Tensor:
        """This makes the device wait."""
        if not (logits := self.logits(model)).amax(-1).isfinite().all():
            raise NotFiniteError("The model's logits are NaN or infinite. Check that its weights are finite.")
        return logits


def unpadded(batches: Sequence[Mapping[str, Tensor]], span: float) -> list[TokensAndLabels]:
    """Their passages, or none if one is too long to be packed, or is not padded on the right."""
    passages = []
    for batch in batches if span else ():
        columns = (batch[key].cpu().numpy().tolist() for key in ("input_ids", "labels", "attention_mask"))
        for tokens, labels, mask in zip(*columns, strict=True):
            length = sum(map(bool, mask))
            if not (1 < length <= min(span, _MOST_TOKENS) and all(mask[:length])):
                return []
            passages.append((tokens[:length], labels[:length]))
    return passages


def packed(
    passages: Sequence[TokensAndLabels], most_tokens: int = _MOST_TOKENS
) -> Iterator[tuple[list[int], PackedRow]]:
    """In their order, each row after the places of its passages."""
    places, row = list[int](), PackedRow()
    for place, (tokens, labels) in enumerate(passages):
        if places and row.size_with(tokens) > min(most_tokens, _MOST_TOKENS):
            yield places, row
            places, row = [], PackedRow()
        places.append(place)
        row.add(tokens, labels)
    yield places, row


def input_device(model: Any) -> torch.device:
    """Offloaded embeddings fetch their inputs themselves."""
    weight: Tensor = model.get_input_embeddings().weight
    return torch.device("cpu") if weight.is_meta else weight.device


def _ignores_the_sequence(adapter: Any) -> bool:
    """A learned prompt adds tokens, and activated LoRA looks for its invocation."""
    return bool(adapter.peft_type == "LORA" and not getattr(adapter, "alora_invocation_tokens", None))
