"""The data of an audit, a repair or a merge, and how the models are called on it."""

from collections.abc import Iterable, Mapping

import torch
from torch import nn

from layerkeep.calling.batches import Batch
from layerkeep.calling.layout_advice import explained_misfit
from layerkeep.calling.measuring import measuring
from layerkeep.calling.objective import Forward, Objective
from layerkeep.calling.sampling import Sample, draw
from layerkeep.kinds import objective_of
from layerkeep.system.errors import LayerkeepError

NOTHING_SCORED = (
    "Every label of the data is -100 or masked. Give data that is scored. If prompts are so long that their "
    "completions are cut off, raise --max-length."
)


def drawn(
    model: nn.Module,
    data: Iterable[Batch],
    samples: int,
    seed: int,
    forward: Forward | None,
    likelihood: str | None,
) -> tuple[Objective, Sample]:
    """Without labels or a word on the likelihood, a row for each sample is read as logits."""
    objective, sample = first_call(model, data, samples, seed, forward, likelihood)
    objective.survey(chunk.batch for chunk in sample)
    with explained_misfit(), measuring(model), torch.no_grad():
        batch = sample.first(1).batch
        if not objective.has_likelihood(batch):
            prediction = objective.predict(batch)
            if prediction.targets is None:
                objective.assume_logits(prediction)
            prediction.scored  # noqa: B018 (it explains what is ambiguous or does not fit)
    return objective, sample


def first_call(
    model: nn.Module,
    data: Iterable[Batch],
    samples: int,
    seed: int,
    forward: Forward | None,
    likelihood: str | None = None,
) -> tuple[Objective, Sample]:
    """The draw and the model's first call on it, which is where data that does not fit shows."""
    objective, sample = objective_of(model, forward, likelihood), draw(data, samples, seed, distributed=False)
    _check_tokens(model, sample)
    with explained_misfit(), measuring(model):
        return objective, objective.in_small_chunks(sample)


def _check_tokens(model: nn.Module, sample: Sample) -> None:
    """An added token may be rare, so that the first call does not meet it."""
    size = max((part.num_embeddings for part in model.modules() if isinstance(part, nn.Embedding)), default=0)
    for batch in (chunk.batch for chunk in sample):
        tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if size and isinstance(tokens, torch.Tensor) and (tokens >= size).any():
            raise LayerkeepError(
                f"The data has the token {int(tokens.max())}, and the model knows only {size}. Use each "
                "model's own tokenizer. Save an adapter that added tokens with save_embedding_layers=True."
            )
