"""`layerkeep.audit`: what a finished update cost, in which layers, and on which inputs."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from layerkeep.adapters.merging import as_whole
from layerkeep.adapters.variants import adds_products, is_peft
from layerkeep.assessing import by_layer, inputs, kinship
from layerkeep.assessing.audit_result import Audit
from layerkeep.assessing.comparison import SideBySide
from layerkeep.assessing.update import Update
from layerkeep.calling.batches import Batch
from layerkeep.calling.measuring import measuring
from layerkeep.calling.objective import Forward
from layerkeep.kinds import kind_of, objective_of
from layerkeep.kinds.classifier import class_names
from layerkeep.kinds.stand_ins import StandIns
from layerkeep.layers import LayerSpec
from layerkeep.system.checks import check_count
from layerkeep.system.errors import LayerkeepError

_PASSAGES, _SAMPLES = 64, 1000
# Each layer takes a pass of its own, so these are fewer.
_PASSAGES_BY_LAYER, _SAMPLES_BY_LAYER = 8, 128
_CHANGES = 10


@torch.inference_mode(False)
def audit(
    base: nn.Module,
    tuned: nn.Module,
    data: Iterable[Batch] | None = None,
    *,
    tokenizer: Any = None,
    classes: Sequence[str] | None = None,
    samples: int | None = None,
    layers: LayerSpec = "block",
    eigenvalues: bool = False,
    seed: int = 0,
    forward: Forward | None = None,
    likelihood: str | None = None,
) -> Audit:
    """Measure how far `tuned` has drifted from `base` on old inputs. Neither model is changed.

    Args:
        base: The model before the fine-tuning.
        tuned: The model after it: a whole one, or a PEFT model.
        data: Batches of old inputs, best ones that the base was not trained on. Labels are optional.
            Without data, a language model writes its own, and an embedder of text gets general ones.
        tokenizer: Lets a language model write, and shows tokens as text.
        classes: The names of a classifier's outputs; by default those in its configuration.
        samples: How many to draw: by default 64 passages of text, or 1,000 other samples.
        layers: "module", "block", "stage", or {name: [module or parameter name patterns]}.
        eigenvalues: Also find each layer's top Hessian eigenvalue. That needs labels, and takes far longer.
        seed: For the draw, and for the text that is written.
        forward: (model, batch) -> outputs, for any other call or to select a head.
        likelihood: As in `Keeper.consolidate`. A stock model needs none. Any other's row for each sample is
            read as "categorical" where there are no labels, unless it looks like an embedding.

    Examples:
        Only the second layer is changed, so all of the drift is its own.

        >>> import copy, torch
        >>> base = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 3))
        >>> tuned = copy.deepcopy(base)
        >>> tuned[1].weight.data *= 2
        >>> found = audit(base, tuned, [torch.randn(50, 4)], layers="module")
        >>> found.layers == {"0": 0, "1": found.drift}
        True
    """
    update = _update(base, tuned, eigenvalues)
    kind = kind_of(update.base, likelihood)
    samples = (_PASSAGES if kind.writes_text else _SAMPLES) if samples is None else samples
    check_count("samples", samples)
    if data is None:
        data = kind.stand_in(update.base, tokenizer, samples, seed)
    before, sample = inputs.drawn(update.base, data, samples, seed, forward, likelihood)
    after = objective_of(update.model, forward, before.likelihood)

    kind = kind_of(update.base, before.likelihood)
    both = SideBySide(
        before,
        after,
        kind,
        getattr(update.base, "tokenizer", None) if tokenizer is None else tokenizer,
        classes or class_names(update.model),
    )
    with measuring(update.base), measuring(update.model):
        for chunk in sample:
            both.add(chunk)
        changes = sorted(both.changes, key=lambda change: (-change.drift, change.index))
        shown = both.with_whole_answers([each for each in changes[:_CHANGES] if each.drift > 0], sample)
    drift, interval = both.drift()

    few = sample.part(0, _PASSAGES_BY_LAYER if kind.writes_text else _SAMPLES_BY_LAYER)
    found = by_layer.layers_of(update, after, few, layers)
    alone = by_layer.drifts_alone(update, after, few, found, seed)
    total, is_generated = sum(alone.values()), isinstance(data, StandIns)
    return Audit(
        drift=drift,
        likelihood=str(before.likelihood),
        neighbours=both.neighbours.kept(),
        interval=interval,
        samples=len(changes),
        self_generated=is_generated,
        layers={name: drift * (own / total) if total else 0.0 for name, own in alone.items()},
        alone=alone,
        moved={layer.name: by_layer.distance(update, layer) for layer in found},
        eigenvalues=by_layer.eigenvalues_of(update, after, few, found, seed) if eigenvalues else None,
        changes=shown,
        accuracy=both.accuracy() if kind.score == "accuracy" and not is_generated else None,
        perplexity=both.perplexity() if kind.score == "perplexity" and not is_generated else None,
    )


def _update(base: nn.Module, tuned: nn.Module, needs_whole: bool) -> Update:
    """LoRA on the base's own weights is measured as it is. Any other adapter is merged into a copy."""
    tuned = kinship.checked_model("tuned", tuned)
    if kinship.checked_model("base", base) is tuned:
        raise LayerkeepError(
            "The base and the tuned model are one object, so no drift could show. Training works in place: "
            "load the base again."
        )
    base = kinship.checked_base(base, tuned)
    if needs_whole or is_peft(base) or not adds_products(tuned) or kinship.moved_under_adapter(base, tuned):
        return Update(as_whole("the base", base), as_whole("the tuned model", tuned))
    return Update(base, tuned)
