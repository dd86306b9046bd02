"""The Fisher of the linear layers under adapters, as one Kronecker product each (Martens and Grosse 2015).

It is measured on each layer's inputs and output gradients, and not on the adapter's factors. So it does
not depend on the adapter, which may be fresh, and the layer's own weight may be frozen or quantised.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from layerkeep.adapters.layers import lora_pairs
from layerkeep.calling.objective import Objective
from layerkeep.calling.prediction import working_dtype
from layerkeep.calling.sampling import Chunk, Sample
from layerkeep.curvature.fisher.diagonal import reached_anywhere, refuse_overflow, total_units
from layerkeep.curvature.fisher.factors import Factor, Spectrum, add_partial_traces
from layerkeep.curvature.gradients.ownership import Order, arrange, matching_order, scaled_gradients
from layerkeep.curvature.gradients.sample_gradients import Signal
from layerkeep.system.progress import tracked

RANK = 64
"""The eigenvectors that are kept on each side."""


@dataclass(frozen=True)
class KroneckerProduct:
    """outputs ⊗ inputs, where `inputs` has the trace 1."""

    outputs: Spectrum
    inputs: Spectrum

    @property
    def shapes(self) -> tuple[torch.Size, torch.Size]:
        return self.outputs.vectors.shape, self.inputs.vectors.shape


class _Sums:
    """Σ X Xᵀ and Σ Xᵀ X over the samples' gradients X, and their common trace."""

    def __init__(self, layer: nn.Module) -> None:
        up, down, _ = lora_pairs(layer)[0]
        like = up.new_empty(0, dtype=working_dtype(up.dtype))
        self.sides = [Factor(1, size, RANK, like) for size in (len(up), down.shape[1])]
        self.trace = like.new_zeros(())

    def add(self, gradients: Tensor, inputs: Tensor, samples: int, order: Order | None) -> None:
        # The gradients of different samples are uncorrelated, so rows that cannot be told to belong
        # together (a routed expert's, say) may count as samples of their own.
        rows = inputs.shape[:-1].numel()
        count = samples if order and rows % samples == 0 else rows
        gradients, inputs = (
            arrange(part.reshape(rows, -1), count, order).unsqueeze(1).to(self.trace)
            for part in (gradients, inputs)
        )
        self.trace += add_partial_traces(self.sides[0], self.sides[1], gradients, inputs)

    def product(self, earlier: KroneckerProduct | None, decay: float) -> KroneckerProduct:
        trace = self.trace
        if earlier is not None:
            before = earlier.outputs.trace()
            trace = trace + decay * before
            earlier.outputs.scaled(decay).add_to(self.sides[0])
            earlier.inputs.scaled(decay * before).add_to(self.sides[1])
        outputs, inputs = (side.spectrum(trace) for side in self.sides)
        return KroneckerProduct(outputs, inputs.scaled(1 / trace.clamp(min=torch.finfo(trace.dtype).tiny)))


def measure_adapted_layers(
    objective: Objective,
    sample: Sample,
    layers: Mapping[str, nn.Module],
    signal: Signal,
    earlier: Mapping[str, KroneckerProduct],
    decay: float,
) -> dict[str, KroneckerProduct]:
    """For the `layers` that the task reaches: its curvature, plus `decay` times the `earlier` tasks'."""
    sums = {path: _Sums(layer) for path, layer in layers.items()}
    seen, units = set(), 0
    orders: dict[str, Order | None] = {}
    with sample.ranks.together():
        for chunk in tracked(sample, "Measuring the importance of the weights"):
            calls = _Calls(objective, layers, chunk)
            units += calls.prediction.units
            for path, gradients, inputs in calls.gradients(signal, orders):
                sums[path].add(gradients, inputs, len(chunk.indices), orders.get(path, "by sample"))
                seen.add(path)
            del calls
    count, reached = total_units(sample, units), reached_anywhere(sample, seen)
    products = {}
    for path in (path for path in layers if path in reached):
        own = sums.pop(path)
        totals = [own.trace, *(side.total for side in own.sides)]
        sample.ranks.sum_(totals)
        for total in totals:
            refuse_overflow(path, total.div_(count))
        products[path] = product = own.product(earlier.get(path), decay)
        sample.ranks.share_([*product.outputs, *product.inputs])
    return products


class _Calls:
    """One forward pass, with what went into each adapted layer and where its output's gradient arrives."""

    def __init__(self, objective: Objective, layers: Mapping[str, nn.Module], chunk: Chunk) -> None:
        self._calls: list[tuple[str, Tensor, GradientEdge]] = []
        self._indices = chunk.indices
        with ExitStack() as hooks:
            for path, layer in layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(self._note, path), with_kwargs=True))
            self.prediction = objective.predict(chunk.batch)

    def gradients(
        self, signal: Signal, orders: dict[str, Order | None]
    ) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Adds to `orders` the layers whose inputs do not plainly have the samples first."""
        edges = [edge for _, _, edge in self._calls]
        for values in signal(self.prediction, self._indices) if edges else ():
            found = torch.autograd.grad(values.sum(), edges, retain_graph=True, allow_unused=True)
            self._find_orders(values, found, orders)
            for (path, inputs, _), gradients in zip(self._calls, found, strict=True):
                if gradients is not None:
                    yield path, gradients, inputs

    def _find_orders(
        self, values: Tensor, found: Sequence[Tensor | None], orders: dict[str, Order | None]
    ) -> None:
        size = len(values)
        unclear = [
            (path, edge, plain)
            for (path, inputs, edge), plain in zip(self._calls, found, strict=True)
            if plain is not None
            and path not in orders
            and (len(inputs) != size or size in inputs.shape[1:-1])
        ]
        if size > 1 and unclear:
            rescaled = scaled_gradients(values, [edge for _, edge, _ in unclear])
            for (path, _, plain), scaled in zip(unclear, rescaled, strict=True):
                if plain.any():
                    orders[path] = matching_order(plain, scaled, plain.ndim - 1, size)

    def _note(self, path: str, _layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        if output.requires_grad and output.numel():
            self._calls.append((path, (*args, *kwargs.values())[0].detach(), get_gradient_edge(output)))
