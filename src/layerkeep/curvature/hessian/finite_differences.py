"""Checking a Hessian product against the change of the gradient over a small step.

Autograd gives a wrong product without an error where a model detaches part of its computation, or has a
backward function that cannot itself be differentiated.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from layerkeep.curvature.hessian.graph import GradientGraph, derivatives
from layerkeep.curvature.hessian.held_kinks import HeldKinks

# As shares of the weights' size.
_STEPS = (2.5e-4, 2e-3)
_TOLERANCE = 0.02
_MOST_DISAGREEMENT = 0.2
_ROUNDINGS = 30
_ENTRIES_COMPARED = 1024
# In a smaller layer, two errors may agree by chance.
_FEWEST_ENTRIES = 12
# The direction also stretches each weight, which is what a wrong norm gets wrong.
_STRETCH = 0.5


def wrong_layers(loss: Callable[[], Tensor], layers: Mapping[str, Mapping[str, Tensor]]) -> list[str]:
    """The layers whose rows of a product differ from finite differences, by the same at two step sizes.

    Rounding, and kinks that are not held, make them differ too, but by an amount that depends on the step.
    """
    parameters = {name: value for own in layers.values() for name, value in own.items()}
    generator = torch.Generator().manual_seed(0)
    noises = {name: _noise(value.detach(), generator) for name, value in parameters.items()}
    direction = {name: _mixed(value.detach(), _STRETCH, noises[name]) for name, value in parameters.items()}
    kinks = HeldKinks()

    def smooth_loss() -> Tensor:
        with kinks:
            return loss()

    rows = GradientGraph(smooth_loss(), parameters).product(direction, parameters)
    product = _some_entries(rows, parameters)
    del direction, rows

    def gradient_at(step: float) -> dict[str, Tensor]:
        with _moved(parameters, noises, step):
            return _some_entries(derivatives(smooth_loss(), parameters), parameters)

    def joined(parts: Mapping[str, Tensor], layer: str) -> Tensor:
        return torch.cat([parts[name] for name in layers[layer]])

    suspects = [layer for layer, own in layers.items() if own]
    suspects = [layer for layer in suspects if len(joined(product, layer)) >= _FEWEST_ENTRIES] or suspects
    errors: dict[str, Tensor] = {}
    for step in _STEPS:
        if not suspects:
            break
        ahead, behind = gradient_at(step), gradient_at(-step)
        for layer in list(suspects):
            expected, gradient = joined(product, layer), joined(ahead, layer)
            error = (gradient - joined(behind, layer)) / (2 * step) - expected
            rounding = _ROUNDINGS * torch.finfo(torch.float32).eps * gradient.norm() / step
            is_large = error.norm() > _TOLERANCE * expected.norm() + rounding
            first = errors.setdefault(layer, error)
            is_steady = first.dist(error) <= _MOST_DISAGREEMENT * first.norm()
            if not (is_large and is_steady):
                suspects.remove(layer)
    return suspects


def _noise(weight: Tensor, generator: torch.Generator) -> Tensor:
    """One number for each row and column. One for each weight would cost more than the passes do."""
    size = float(weight.norm()) / max(1, weight.numel()) ** 0.5 or 0.01
    count = weight.shape[:1].numel() + weight.shape[1:].numel()
    return torch.empty(count, device="cpu").uniform_(-size, size, generator=generator).to(weight)


def _mixed(weight: Tensor, share: float, noise: Tensor) -> Tensor:
    """share · weight + noise, where each row's noise starts one number after that of the row before."""
    matrix = weight.reshape(weight.shape[:1].numel(), weight.shape[1:].numel())
    shifted = noise.as_strided(matrix.shape, (1, 1))
    return torch.add(shifted, matrix, alpha=share, out=torch.empty_like(matrix)).view(weight.shape)


@contextmanager
def _moved(parameters: Mapping[str, Tensor], noises: Mapping[str, Tensor], step: float) -> Iterator[None]:
    """The weights are swapped rather than written to, so the real ones are never touched."""
    originals = {name: parameter.data for name, parameter in parameters.items()}
    try:
        for name, original in originals.items():
            parameters[name].data = _mixed(original, 1 + step * _STRETCH, step * noises[name])
        yield
    finally:
        for name, original in originals.items():
            parameters[name].data = original


def _some_entries(parts: Mapping[str, Tensor], parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Evenly spread ones, so that no vector of the model's size has to be kept."""
    entries = {}
    for name, parameter in parameters.items():
        places = torch.arange(0, parameter.numel(), parameter.numel() // _ENTRIES_COMPARED | 1, device="cpu")
        part = parts[name].to_dense().flatten()[places].cpu() if name in parts else torch.zeros_like(places)
        entries[name] = part.double()
    return entries
