"""Small networks, and their dense float64 Hessians from stock operators alone."""

import copy
import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from layerkeep.layers import find_layers


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 3, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(3)
        self.second = nn.Conv2d(3, 3, 1)

    def forward(self, x):
        y = self.second(F.relu(self.norm(self.first(x)), inplace=True))
        y += x
        return y.relu()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4)
        self.qkv = nn.Linear(4, 12)
        self.out = nn.Linear(4, 4)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        return x + F.gelu(self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))


def convolutional(samples=12):
    model = nn.Sequential(
        nn.Conv2d(2, 3, 3, stride=2, padding=1),
        nn.BatchNorm2d(3),
        nn.ReLU(),
        Residual(),
        Residual(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.5),
        nn.Linear(12, 3),
    )
    model(3 * torch.randn(16, 2, 8, 8) + 1)  # moves the BatchNorm statistics off 0 and 1
    return model, torch.randn(samples, 2, 8, 8), torch.randint(3, (samples,))


def attentive(samples=12):
    encoder = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    model = nn.Sequential(nn.Embedding(7, 4), Attention(), encoder, nn.Flatten(), nn.Linear(20, 3))
    return model, torch.randint(7, (samples, 5)), torch.randint(3, (samples,))


def perceptron(samples=12):
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
    return model, torch.randn(samples, 3), torch.randint(3, (samples,))


class DenseHessian:
    def __init__(self, model, inputs, targets, layers="block", loss=F.cross_entropy):
        model = copy.deepcopy(model).double().eval()
        inputs = inputs.double() if inputs.is_floating_point() else inputs
        found = find_layers(model, layers, lambda: model(inputs))
        self.layers = {layer.name: layer.parameters for layer in found}
        self.names = [name for own in self.layers.values() for name in own]
        parameters = [model.get_parameter(name) for name in self.names]

        def derivative(value, **options):
            parts = torch.autograd.grad(value, parameters, materialize_grads=True, **options)
            return torch.cat([part.reshape(-1) for part in parts])

        with sdpa_kernel(SDPBackend.MATH):
            gradient = derivative(loss(model(inputs), targets), create_graph=True)
        self.matrix = torch.stack([derivative(entry, retain_graph=True) for entry in gradient]).detach()
        self.gradient = gradient.detach()
        self.spans, start = {}, 0
        for layer, own in self.layers.items():
            size = sum(model.get_parameter(name).numel() for name in own)
            self.spans[layer], start = slice(start, start + size), start + size

    def block(self, rows, columns=None):
        return self.matrix[self.spans[rows], self.spans[columns or rows]]

    def eigenvalues(self):
        return {layer: torch.linalg.eigvalsh(self.block(layer))[-1].item() for layer in self.layers}


@functools.cache
def _solved(network, layers):
    torch.manual_seed(0)
    model, inputs, targets = network()
    return model, inputs, targets, DenseHessian(model, inputs, targets, layers)


def solved(network, layers="block"):
    """A fresh copy of a network and its data, with a dense Hessian that is computed only once."""
    return copy.deepcopy(_solved(network, layers))
