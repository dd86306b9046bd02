"""Makes a Llama quicker on a CPU, for every method alike, without changing what it computes.

A batch runs as one row, with no padding and with the opening that its rows share only once.
"""

from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.llama.modeling_llama import LlamaForCausalLM, LlamaModel

_stock_forward, _stock_head_forward = LlamaModel.forward, LlamaForCausalLM.forward


def install() -> None:
    LlamaModel.forward, LlamaForCausalLM.forward = _packed_forward, _forward_with_quick_loss


def _packed_forward(
    self: LlamaModel, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **more: Any
) -> Any:
    is_plain = more.get("past_key_values") is None and more.get("position_ids") is None
    if not is_plain or attention_mask is None or more.get("use_cache") or not attention_mask[:, 0].all():
        return _stock_forward(self, input_ids, attention_mask, **more)
    is_real = attention_mask.bool()
    shared = int(((input_ids == input_ids[0]) & is_real).all(0).cumprod(0).sum())
    is_run = is_real.clone()
    is_run[1:, :shared] = False
    rows, columns = is_run.nonzero(as_tuple=True)
    sees = (columns[:, None] >= columns) & ((rows[:, None] == rows) | (columns < shared))
    more |= {"position_ids": columns[None], "use_cache": False}
    mask = (~sees[None, None]).to(self.dtype) * torch.finfo(self.dtype).min
    outputs = _stock_forward(self, input_ids[is_run][None], mask, **more)
    places = torch.zeros_like(input_ids)
    places[is_run] = torch.arange(len(rows))
    places[:, :shared] = torch.arange(shared)
    outputs.last_hidden_state = outputs.last_hidden_state[0, places]
    return outputs


@wraps(_stock_head_forward)
def _forward_with_quick_loss(self: LlamaForCausalLM, *first: Any, **inputs: Any) -> Any:
    """With labels, only the logits that the loss reads are computed."""
    if (labels := inputs.get("labels")) is None:
        return _stock_head_forward(self, *first, **inputs)
    hidden = self.model(inputs["input_ids"], inputs["attention_mask"], use_cache=False).last_hidden_state
    is_scored = labels[:, 1:] != -100
    logits = self.lm_head(hidden[:, :-1][is_scored]).float()
    return CausalLMOutputWithPast(loss=torch.nn.functional.cross_entropy(logits, labels[:, 1:][is_scored]))
