"""Small tasks, a plain training loop, and comparisons of whole states."""

import pytest
import torch
import torch.nn.functional as F
from keeper_oracles import batched
from torch import nn

import layerkeep as lk

both_forms = pytest.mark.parametrize("importance", ["kronecker", "fisher"])

OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.02, momentum=0.9),
    "adam": lambda model: torch.optim.Adam(model.parameters(), 0.005),
}


def perceptron(width=8, classes=3):
    """The same weights at every call. From a width of 100, a Kronecker update waits several steps."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        layers = [nn.Linear(6, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
        return nn.Sequential(*layers, nn.Linear(width, classes)).double()


def task(seed, samples=32, size=16):
    """Three classes with noisy labels, around a centre of the task's own."""
    generator = torch.Generator().manual_seed(seed)
    inputs, teacher, noise, centre = (
        torch.randn(shape, generator=generator, dtype=torch.float64)
        for shape in ((samples, 6), (6, 3), (samples, 3), (6,))
    )
    return batched(inputs + centre, (inputs @ teacher + noise).argmax(1), size)


def joined(data):
    return tuple(map(torch.cat, zip(*data, strict=True)))


def consolidated(model, data=None, **settings):
    keeper = lk.Keeper(model, **settings)
    keeper.consolidate(task(0) if data is None else data)
    return keeper


def train(model, optimizer, data, steps, first=0):
    for step in range(first, first + steps):
        inputs, targets = data[step % len(data)]
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()


def weights_of(model):
    return {name: value.detach().clone() for name, value in model.named_parameters()}


def divergence(before, after):
    """The mean KL divergence between two sets of logits."""
    return F.kl_div(after.log_softmax(-1), before.softmax(-1), reduction="batchmean").item()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
