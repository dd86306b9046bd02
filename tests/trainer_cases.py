"""A small old task and new task, and the plain loop that every trainer has to agree with."""

import torch
import torch.nn.functional as F
from torch import nn

import layerkeep as lk

PROTECTIONS = {
    "kronecker": {},
    "fisher": {"importance": "fisher"},
    "si": {"importance": "si", "strength": 20},
    "budget": {"budget": 1e-3},
}


class Network(nn.Module):
    """Large enough for a Kronecker update to wait several steps, so that checkpoints fall in between."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, 100), nn.Tanh(), nn.Linear(100, 100), nn.Tanh(), nn.Linear(100, 3)
        )

    def forward(self, inputs, labels=None):
        logits = self.layers(inputs)
        return (
            {"logits": logits}
            if labels is None
            else {"loss": F.cross_entropy(logits, labels), "logits": logits}
        )


def task(seed, samples, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(samples, 8, generator=generator, dtype=dtype)
    return inputs, (inputs @ torch.randn(8, 3, generator=generator, dtype=dtype)).argmax(1)


def batches(seed, count, size=8, dtype=torch.float64):
    inputs, labels = task(seed, count * size, dtype)
    return list(zip(inputs.split(size), labels.split(size), strict=True))


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0)


def train(model, optimizer, data, clip=None):
    for inputs, labels in data:
        optimizer.zero_grad()
        model(inputs, labels)["loss"].backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


def after_old_task(protection, dtype=torch.float64, **consolidation):
    """The same model and Keeper at every call."""
    torch.manual_seed(0)
    model, old = Network().to(dtype), batches(1, 6, dtype=dtype)
    keeper, optimizer = lk.Keeper(model, **PROTECTIONS[protection]), adam(model)
    if protection == "si":
        with keeper.attach(optimizer):
            train(model, optimizer, old)
    else:
        train(model, optimizer, old)
    optimizer.zero_grad()
    keeper.consolidate(old, **consolidation)
    return model, keeper


def by_plain_loop(protection, data, clip=None, make_optimizer=adam):
    model, keeper = after_old_task(protection, data[0][0].dtype, distributed=False)
    optimizer = make_optimizer(model)
    with keeper.attach(optimizer):
        train(model, optimizer, data, clip)
    return model, keeper


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().clone()


def penalty(keeper):
    with torch.no_grad():
        return keeper.penalty().item()


def path_integral(keeper):
    """What SI has gathered on the present task."""
    state = keeper.state_dict()
    return torch.cat([state[key].flatten() for key in sorted(state) if key.startswith("progress/path/")])


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
