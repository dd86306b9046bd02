"""The answers of a model with an encoder and a decoder, as batches on which it can be scored."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from layerkeep.calling.batches import batch_size, to_device
from layerkeep.calling.measuring import measuring
from layerkeep.kinds.kind import stock_model
from layerkeep.system.out_of_memory import explaining_memory
from layerkeep.system.sharding.gathering import gathering

SCORED = "scored"
"""The key of a mask over the decoder's positions, in a batch whose answers the model wrote itself."""


@contextmanager
def writing(model: nn.Module, seed: int) -> Iterator[None]:
    with (
        explaining_memory("writing the model's answers", "Lower the size of the batches."),
        measuring(model),
        gathering(model),
        torch.no_grad(),
    ):
        # `measuring` puts back the random state of the CPU and of the model's devices.
        torch.default_generator.manual_seed(seed)
        yield


def answered(
    model: nn.Module, inputs: Mapping[str, Any], length: int, start: Tensor | None = None, heat: float = 0.0
) -> dict[str, Any]:
    """`inputs`, with `length` more tokens for the decoder after `start`. With no `heat`, the likeliest."""
    whole = stock_model(model)
    settings, device = whole.generation_config, next(whole.parameters()).device
    if start is None:
        start = torch.full((batch_size(inputs), 1), first_token(whole))
    config = whole.config
    room = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    width = min(start.shape[1] + length - 1, room or torch.inf)
    stops = settings.eos_token_id
    ends = torch.tensor([] if stops is None else stops, dtype=torch.long).view(-1)
    tokens = torch.cat([start, start[:, :1].expand(-1, int(width) - start.shape[1] + 1)], 1)
    scored = torch.zeros(len(tokens), int(width), dtype=torch.bool)
    is_open = torch.ones(len(tokens), dtype=torch.bool)

    arguments, newest = to_device(dict(inputs), device), start
    for place in range(start.shape[1] - 1, int(width)):
        result = whole(**arguments, decoder_input_ids=newest.to(device), use_cache=True)
        logits = result.logits[:, -1].float().cpu()
        chosen = (logits / heat).softmax(1).multinomial(1)[:, 0] if heat else logits.argmax(1)
        scored[:, place], tokens[:, place + 1] = is_open, chosen
        is_open = is_open & ~torch.isin(chosen, ends)
        if not is_open.any():
            break
        arguments = {key: value for key, value in arguments.items() if key == "attention_mask"} | {
            "encoder_outputs": _encoder_outputs(result),
            "past_key_values": result.past_key_values,
        }
        newest = chosen[:, None]
    return {**inputs, "decoder_input_ids": tokens[:, :-1], SCORED: scored}


def answer_tokens(batch: Mapping[str, Any], row: int) -> list[int]:
    """What the model wrote, without the token at which it stopped."""
    return list(batch["decoder_input_ids"][row][batch[SCORED][row]][1:].tolist())


def first_token(whole: Any) -> int:
    places = (whole.generation_config, whole.config)
    found = (getattr(each, f"{name}_token_id", None) for name in ("decoder_start", "bos") for each in places)
    return int(next((token for token in found if token is not None), 0))


def _encoder_outputs(result: Any) -> Any:
    from transformers.modeling_outputs import BaseModelOutput

    return BaseModelOutput(last_hidden_state=result.encoder_last_hidden_state)
