"""Products with the layer blocks of the Hessian of the mean loss over a fixed sample."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from layerkeep.calling.batches import Batch
from layerkeep.calling.measuring import same_random_numbers
from layerkeep.calling.objective import Objective
from layerkeep.calling.precision import full_precision
from layerkeep.calling.sampling import Sample
from layerkeep.curvature.hessian.chunking import batches_of, bytes_per_sample, even_size, probe_batch
from layerkeep.curvature.hessian.finite_differences import wrong_layers
from layerkeep.curvature.hessian.first_guess import first_guess
from layerkeep.curvature.hessian.graph import GradientGraph, derivatives, summed_loss
from layerkeep.layers import Layer
from layerkeep.system.errors import LayerkeepError, NotFiniteError, warn
from layerkeep.system.out_of_memory import explaining_memory, raise_if_out_of_memory
from layerkeep.system.user_text import quoted_listing
from layerkeep.system.wrappers import named_parameters

T = TypeVar("T")

DEFAULT_MEMORY_GIB = 4.0


class Hessian:
    """Vectors are flat, one for each layer.

    If the graphs of all samples fit in `memory_gib`, they are recorded once and shared by all
    products. Otherwise each product records them anew, a chunk at a time. The products are the same.
    """

    def __init__(
        self, objective: Objective, sample: Sample, layers: Sequence[Layer], memory_gib: float, fast: bool
    ) -> None:
        self._objective, self._sample, self._memory = objective, sample, memory_gib * 2**30
        self.fast = fast
        """Whether the fast convolutions are in use; false once they have failed on this model."""
        trainable = {name: p for name, p in named_parameters(objective.model).items() if p.requires_grad}
        self.parameters: dict[str, dict[str, Tensor]] = {
            layer.name: {name: trainable[name] for name in layer.parameters if name in trainable}
            for layer in layers
        }
        self._all_parameters = {name: p for own in self.parameters.values() for name, p in own.items()}
        self._kept: list[GradientGraph] | None = None
        self._chunk_size = 1
        with sample.ranks.together():
            own_reached, guess, units = self._with_fallback(self._record, self._record)
        self._units = sample.ranks.total(units)
        if not self._units:
            raise LayerkeepError("The samples hold no scored target: every label is ignored or padding.")
        reached = {name for names in sample.ranks.gather(own_reached) for name in names}
        self.reached = [layer for layer, own in self.parameters.items() if reached.intersection(own)]
        """The layers that the loss depends on, shallow to deep."""
        self.guess = dict(zip(self.reached, self._mean(guess, self.reached), strict=True))
        """Vectors that lean towards the top eigenvectors; they may be zero."""

    def product(self, direction: Mapping[str, Tensor], into: Sequence[str]) -> list[Tensor]:
        """Σ_m H_ℓm direction[m] for each layer ℓ of `into`."""
        sources = {name: p for layer in direction for name, p in self.parameters[layer].items()}
        pieces = {
            name: piece.to(sources[name])
            for layer, vector in direction.items()
            for name, piece in self.by_parameter(layer, vector).items()
        }
        wanted = {name: parameter for layer in into for name, parameter in self.parameters[layer].items()}

        def multiply() -> dict[str, Tensor]:
            total: dict[str, Tensor] = {}
            for graph in self._graphs(sources):
                _accumulate(total, graph.product(pieces, wanted))
                del graph  # or two chunks' graphs would be alive at once
            return total

        def record_and_multiply() -> dict[str, Tensor]:
            self._record()
            return multiply()

        with self._sample.ranks.together():
            total = self._with_fallback(multiply, record_and_multiply)
        return self._mean(total, into)

    def by_parameter(self, layer: str, vector: Tensor) -> dict[str, Tensor]:
        own = self.parameters[layer]
        pieces = vector.split([parameter.numel() for parameter in own.values()])
        return {name: piece.view(own[name].shape) for name, piece in zip(own, pieces, strict=True)}

    def gradient(self) -> dict[str, Tensor]:
        """Of the mean loss, for the reached layers."""
        total: dict[str, Tensor] = {}
        with self._sample.ranks.together():
            for batch in self._batches():
                loss, _ = summed_loss(self._objective, batch, False)
                _accumulate(total, derivatives(loss, self._all_parameters))
        return dict(zip(self.reached, self._mean(total, self.reached), strict=True))

    def mean_loss(self) -> float:
        """At the model's present weights, which need not be those of the Hessian."""
        with self._sample.ranks.together(), torch.no_grad():
            total = sum(float(summed_loss(self._objective, batch, False)[0]) for batch in self._batches())
        return self._sample.ranks.total(total) / self._units

    def warn_if_wrong(self) -> None:
        """Tries one product on two samples."""
        batch = next(batches_of(self._sample, min(2, self._chunk_size)), None)

        def loss() -> Tensor:
            with same_random_numbers(self._objective.model):
                return summed_loss(self._objective, batch, self.fast)[0]

        def check() -> list[str]:
            layers = {name: self.parameters[name] for name in self.reached}
            return [] if batch is None else wrong_layers(loss, layers)

        def record_and_check() -> list[str]:
            self._record()
            return check()

        with self._sample.ranks.together(), suppress(NotFiniteError):  # a step may leave the loss's domain
            if wrong := self._with_fallback(check, record_and_check):
                warn(
                    f"{quoted_listing(wrong)}: autograd's second derivatives disagree with finite "
                    "differences, so the eigenvalues are not those of the loss. The model detaches part of "
                    "its computation, rounds with a straight-through gradient, has its own backward "
                    "function, or has DoRA or weight_norm under a gradient checkpoint. Use plain operations "
                    "while measuring."
                )

    def release(self) -> None:
        self._kept = None

    def _batches(self) -> Iterator[Batch]:
        return batches_of(self._sample, self._chunk_size)

    def _graphs(self, sources: Mapping[str, Tensor]) -> Iterator[GradientGraph]:
        if self._kept is not None:
            yield from self._kept
            return
        for batch in self._batches():
            yield GradientGraph(summed_loss(self._objective, batch, self.fast)[0], sources)

    def _record(self) -> tuple[set[str], dict[str, Tensor], int]:
        """Plan the chunks and pass over them once, for this rank's reached parameters, guess and units."""
        self._kept = None
        kept = self._plan()
        reached: set[str] = set()
        guess: dict[str, Tensor] = {}
        graphs, units = [], 0
        for index, batch in enumerate(self._batches()):
            loss, prediction = summed_loss(self._objective, batch, self.fast)
            graph = GradientGraph(loss, self._all_parameters)
            if index == 0:
                graph.refuse_once_differentiable()
            reached |= graph.reached
            _accumulate(guess, first_guess(prediction, loss, self._all_parameters))
            units += prediction.units
            if kept:
                graphs.append(graph)
            del loss, prediction, graph
        self._kept = graphs if kept else None
        return reached, guess, units

    def _plan(self) -> bool:
        """Choose the chunk size, and say whether all chunks can be kept."""
        probe = probe_batch(self._sample)
        if probe is None:
            return True
        need = bytes_per_sample(self._objective, probe, self.fast)
        if need > self._memory:
            warn(
                f"One sample's graph needs about {need / 2**30:.2g} GiB, more than the memory limit. "
                "Going on with one sample at a time; use smaller inputs to stay under the limit."
            )
        count = sum(len(chunk.indices) for chunk in self._sample)
        self._chunk_size = even_size(count, max(1, int(self._memory / need)))
        return self._chunk_size >= count

    def _with_fallback(self, attempt: Callable[[], T], retry: Callable[[], T]) -> T:
        """A model may defeat the fast convolutions, as by calling them in a way that they do not foresee."""
        if self.fast:
            try:
                return attempt()
            except (RuntimeError, TypeError) as error:
                raise_if_out_of_memory(error)
                self.fast, attempt = False, retry
        try:
            return attempt()
        except RuntimeError as error:
            if "derivative for" not in str(error):
                raise
            raise LayerkeepError(
                f"The model uses an operator without a derivative that the Hessian needs ({error}). "
                "Replace it with plain PyTorch operations while profiling."
            ) from error

    def _mean(self, sums: Mapping[str, Tensor], layers: Sequence[str]) -> list[Tensor]:
        vectors = []
        for layer in layers:
            parts = [
                (sums[name] if name in sums else torch.zeros_like(parameter)).reshape(-1)
                for name, parameter in self.parameters[layer].items()
            ]
            vectors.append(torch.cat([part.to(parts[0].device) for part in parts]))
        self._sample.ranks.sum_(vectors)
        for layer, vector in zip(layers, vectors, strict=True):
            if not vector.div_(self._units).sum().isfinite():
                raise NotFiniteError(
                    f"A derivative of the loss is NaN or infinite in layer {layer!r}. Check the samples, "
                    "and look for a root, norm or logarithm taken at zero."
                )
        return vectors


def _accumulate(total: dict[str, Tensor], parts: Mapping[str, Tensor]) -> None:
    for name, part in parts.items():
        total[name] = total[name] + part if name in total else part


@contextmanager
def open_hessian(
    objective: Objective,
    sample: Sample,
    layers: Sequence[Layer],
    memory_gib: float = DEFAULT_MEMORY_GIB,
    fast: bool = True,
) -> Iterator[Hessian]:
    """To be used inside `measuring`. The graphs are released at the end."""
    with (
        explaining_memory("multiplying by the Hessian", "Lower the memory limit, or the size of the inputs."),
        full_precision(objective.model, copy_frozen=False),
        sdpa_kernel(SDPBackend.MATH),  # fused attention has no second derivative
    ):
        hessian = Hessian(objective, sample, layers, memory_gib, fast)
        try:
            hessian.warn_if_wrong()
            yield hessian
        finally:
            hessian.release()
