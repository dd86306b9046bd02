"""A plain LoRA tuning, as the benchmark of the repair takes it."""

import peft
import torch
from settings import Setting
from texts import UNSCORED, Batch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM


def load_model(setting: Setting) -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(setting.model, dtype=torch.float32)


def make_trainable(model: nn.Module, setting: Setting, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def adamw(model: nn.Module, rate: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(trainable(model).values(), lr=rate, weight_decay=0, fused=True)


def completion_loss(model: nn.Module, batch: Batch) -> Tensor:
    """Equal to `model(**batch).loss`, without the logits of the columns that hold only prompts."""
    inputs = dict(batch)
    labels = inputs.pop("labels")
    width = int((labels != UNSCORED).sum(1).max())
    columns = torch.arange(labels.shape[1] - width, labels.shape[1])
    logits = model(**inputs, logits_to_keep=columns - 1, use_cache=False).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, columns].flatten())


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()
