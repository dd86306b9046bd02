"""Trial moves of a model's weights, and the drift that they cause."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from layerkeep.calling.gradient_sums import GradientSums
from layerkeep.calling.objective import Objective
from layerkeep.calling.sampling import Sample
from layerkeep.curvature.fisher.diagonal import along
from layerkeep.protection.terms import Term
from layerkeep.system.sharding.lending import exchange_content, kept_like
from layerkeep.system.sharding.shards import as_whole


@torch.no_grad()
def true_drift(
    objective: Objective, sample: Sample, parameters: Mapping[str, Tensor], weights: Mapping[str, Tensor]
) -> float:
    """The mean KL divergence from the model as it is to the model with `weights`.

    Chunk by chunk: a language model's logits for all the samples would fill the memory.
    """
    total, units = 0.0, 0
    with sample.ranks.together():
        for chunk in sample:
            before = objective.predict(chunk.batch).scored.rows
            with swapped(parameters, weights):
                after = objective.predict(chunk.batch).scored.rows
            total, units = (
                total + objective.family.divergence(before, after).sum().item(),
                units + len(before),
            )
    return sample.ranks.total(total) / max(sample.ranks.total(units), 1)


def random_gradient(
    objective: Objective, sample: Sample, terms: Sequence[Term], parameters: Mapping[str, Tensor], seed: int
) -> dict[str, Tensor]:
    names = [name for term in terms for name in term.names]
    sums = GradientSums([parameters[name] for name in names], sample.ranks)
    with sample.ranks.together():
        for chunk in sample:
            prediction = objective.predict(chunk.batch)
            rows = prediction.scored.rows.detach()
            pull = prediction.family.random_gradient(rows, prediction.uniforms(seed, chunk.indices))
            sums.add(along(prediction, pull).sum())
    return dict(zip(names, map(as_whole, sums.totals()), strict=True))


def normal_noise(
    parameters: Mapping[str, Tensor], names: Iterable[str], seed: int
) -> Iterator[tuple[str, Tensor]]:
    """Whole, and the same on any rank and device."""
    generator = torch.Generator().manual_seed(seed % 2**64)
    for name in sorted(names):
        weight = parameters[name].data
        yield (
            name,
            torch.randn(weight.shape, generator=generator, device="cpu").to(weight.device, weight.dtype),
        )


def stepped(
    parameters: Mapping[str, Tensor], direction: Mapping[str, Tensor], length: float
) -> dict[str, Tensor]:
    """The weights after a step against `direction`, in their own precision."""
    return {
        name: kept_like(
            parameters[name].data.sub(step, alpha=length).to(parameters[name].dtype), parameters[name]
        )
        for name, step in direction.items()
    }


@contextmanager
def swapped(parameters: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> Iterator[None]:
    """The weights are swapped rather than written to, so the real ones are never touched."""
    with ExitStack() as undo:
        for name, weight in weights.items():
            undo.callback(exchange_content, parameters[name], exchange_content(parameters[name], weight))
        yield
