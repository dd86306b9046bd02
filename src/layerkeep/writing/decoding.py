"""Running a causal language model a token at a time, while the caller chooses each token."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from layerkeep.adapters.variants import inner_model
from layerkeep.calling.packing import attention_span, input_device
from layerkeep.writing.chat_template import shared_start

Choose: TypeAlias = Callable[[list[int], Tensor], Sequence[int | None]]
"""Given the places of the rows that still run and their float32 logits, which it may change, it gives the
token from which each goes on, or None for a row that is finished."""


@torch.no_grad()
def decode(model: Any, rows: Sequence[list[int]], choose: Choose, padding: int, most_steps: int) -> None:
    """The model's generation configuration is ignored. Rows that begin alike are quickest together."""
    if not (span := attention_span(model)):
        return _generate(model, rows, choose, padding, most_steps)
    # The padding then lies after the shared opening, where a sliding window would count it.
    shared = max(0, len(shared_start(rows)) - 1) if span == math.inf and len(rows) > 1 else 0
    device, (name, cache) = input_device(model), _new_cache(inner_model(model))
    options = {name: cache, "use_cache": True, "logits_to_keep": 1}
    if shared:
        model(input_ids=torch.tensor([rows[0][:shared]], device=device), **options)
        cache.batch_repeat_interleave(len(rows))
    tokens, mask = _padded([row[shared:] for row in rows], padding, device)
    mask, running = F.pad(mask, (shared, 0), value=1), list(range(len(rows)))
    for _ in range(most_steps):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        logits = model(input_ids=tokens, attention_mask=mask, position_ids=positions, **options).logits
        chosen = choose(running, logits[:, -1].float())
        if not (going := [place for place, token in enumerate(chosen) if token is not None]):
            break
        if len(going) < len(running):
            cache.reorder_cache(torch.tensor(going, device=device))
        running, mask = [running[place] for place in going], F.pad(mask[going], (0, 1), value=1)
        tokens = torch.tensor([[chosen[place]] for place in going], device=device)
    return None


def _new_cache(model: Any) -> tuple[str, Any]:
    """After the name of its argument, which has changed within Transformers 5."""
    from transformers import DynamicCache

    is_renamed = "cache" in inspect.signature(type(model).forward).parameters
    return "cache" if is_renamed else "past_key_values", DynamicCache(config=model.config)


def _generate(model: Any, rows: Sequence[list[int]], choose: Choose, padding: int, most_steps: int) -> None:
    """For any model: Transformers runs it and its cache, and finished rows run on unseen."""
    from transformers import GenerationConfig

    tokens, mask = _padded(rows, padding, input_device(model))
    running = list(range(len(rows)))

    def force(_written: Tensor, logits: Tensor) -> Tensor:
        if not running:  # on some devices, Transformers stops a step late
            return logits
        chosen = dict(zip(running, choose(list(running), logits[running].float()), strict=True))
        running[:] = [place for place, token in chosen.items() if token is not None]
        forced = [[padding if chosen.get(place) is None else chosen[place]] for place in range(len(rows))]
        return torch.full_like(logits, -torch.inf).scatter_(1, torch.tensor(forced, device=logits.device), 0)

    def is_finished(written: Tensor, _scores: Tensor) -> Tensor:
        return torch.full((len(rows),), not running, device=written.device)

    with ExitStack() as undo:
        # The model's own configuration would add its penalties, beams and stops to any that is passed.
        for owner in {model, inner_model(model)}:
            if "generation_config" in vars(owner):  # PEFT hands its own down, if a script gave it one
                undo.callback(setattr, owner, "generation_config", owner.generation_config)
                owner.generation_config = GenerationConfig(pad_token_id=padding)
        model.generate(
            input_ids=tokens,
            attention_mask=mask,
            max_new_tokens=most_steps,
            use_cache=True,
            synced_gpus=False,
            logits_processor=[force],
            stopping_criteria=[is_finished],
        )


def _padded(rows: Sequence[list[int]], padding: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """On the left, with the mask."""
    width = max(map(len, rows))
    return (
        torch.tensor([[padding] * (width - len(row)) + row for row in rows], device=device),
        torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device),
    )
