"""The answers of a model with an encoder and a decoder, as batches on which it can be scored."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from layerkeep.calling.batches import batch_size, to_device
from layerkeep.calling.measuring import measuring
from layerkeep.calling.padding import SCORED
from layerkeep.kinds.kind import stock_model
from layerkeep.system.extras import library
from layerkeep.system.out_of_memory import explaining_memory
from layerkeep.system.sharding.gathering import gathering


@contextmanager
def writing(model: nn.Module, seed: int) -> Iterator[None]:
    with (
        explaining_memory("writing the model's answers", "Lower the size of the batches."),
        measuring(model),
        gathering(model),
        torch.no_grad(),
    ):
        torch.default_generator.manual_seed(seed)  # `measuring` puts the random states back
        if (device := next(model.parameters()).device).type not in ("cpu", "meta"):
            torch.get_device_module(device).manual_seed(seed)
        yield


def answered(
    model: nn.Module, inputs: Mapping[str, Any], length: int, start: Tensor | None = None, heat: float = 0.0
) -> dict[str, Any]:
    """`inputs`, with `length` more tokens for the decoder after `start`. With no `heat`, the likeliest."""
    whole = stock_model(model)
    start = _usual_start(whole, inputs) if start is None else start
    given = start.shape[1]
    # `generate` calls the encoder outside a trainer's autocast.
    cast = {key: each.to(whole.dtype) for key, each in inputs.items() if _is_real(each)}
    # Whisper's own `generate` would choose the start itself, and leave it out of the result.
    tokens = (
        library("transformers", "hf")
        .GenerationMixin.generate(
            whole,
            **to_device({**inputs, **cast, "decoder_input_ids": start}, whole.device),
            **sampling(heat),
            max_length=min(given + length, _room(whole.config)),
            min_length=0,
        )
        .cpu()
    )
    scored = F.pad(until_the_end(whole, tokens[:, given:]), (given - 1, 0))
    return {**inputs, "decoder_input_ids": tokens[:, :-1], SCORED: scored}


def dictated(
    model: nn.Module, inputs: Mapping[str, Any], answers: list[list[int]], start: Tensor | None = None
) -> dict[str, Any]:
    """As `answered`, with tokens that the model did not choose. What it expects after each is scored."""
    whole = stock_model(model)
    start = _usual_start(whole, inputs) if start is None else start
    rows = [torch.tensor(each[: _room(whole.config) - start.shape[1]]) for each in answers]
    scored = pad_sequence([torch.ones(len(row) + 1, dtype=torch.bool) for row in rows], batch_first=True)
    tokens = torch.cat([start, pad_sequence(rows, batch_first=True)], 1)
    return {**inputs, "decoder_input_ids": tokens, SCORED: F.pad(scored, (start.shape[1] - 1, 0))}


def sampling(heat: float) -> dict[str, Any]:
    """Options for `generate` that give one plain sequence, whatever the model's own settings are."""
    plain = {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False, "use_cache": True}
    return plain | ({"do_sample": True, "temperature": heat} if heat else {"do_sample": False})


def until_the_end(whole: Any, written: Tensor) -> Tensor:
    """Which tokens come no later than the first that ends an answer."""
    stops = whole.generation_config.eos_token_id
    is_end = torch.isin(written, torch.tensor([] if stops is None else stops, dtype=torch.long)).long()
    return is_end.cumsum(1) - is_end == 0


def answer_tokens(batch: Mapping[str, Any], row: int) -> list[int]:
    """What the model wrote, without the token at which it stopped."""
    return list(batch["decoder_input_ids"][row][batch[SCORED][row]][1:].tolist())


def first_token(whole: Any) -> int:
    places = (whole.generation_config, whole.config)
    found = (getattr(each, f"{name}_token_id", None) for name in ("decoder_start", "bos") for each in places)
    return int(next((token for token in found if token is not None), 0))


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _usual_start(whole: Any, inputs: Mapping[str, Any]) -> Tensor:
    return torch.full((batch_size(inputs), 1), first_token(whole))


def _room(config: Any) -> int:
    limits = (getattr(config, name, None) for name in ("max_target_positions", "max_position_embeddings"))
    return next(filter(None, limits), sys.maxsize)
