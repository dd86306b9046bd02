"""A classifier's or a tagger's abilities, which are its classes."""

from collections.abc import Sequence

from torch import Tensor

from layerkeep.assessing.abilities.shares import NEAR, Mark, Source
from layerkeep.calling.likelihoods import Bernoulli, Categorical
from layerkeep.kinds.kind import class_name


def marks_by_class(
    family: object,
    before: Tensor,
    after: Tensor,
    labels: Tensor | None,
    classes: Sequence[str] | None,
    source: Source,
) -> list[Mark]:
    """Of one sample, from the logits at its scored positions. Without labels, the base's answers are those.

    A sample counts once for each class in it, since its positions are not independent.
    """
    source = "unlabelled" if labels is None and source == "own" else source

    def mark(number: int, *are_right: Tensor) -> Mark:
        was_right, is_right = (bool(each.float().mean() > 0.5) for each in are_right)
        return Mark(NEAR if source == "near" else class_name(number, classes), source, was_right, is_right)

    if isinstance(family, Categorical):
        old, new = before.argmax(1).cpu(), after.argmax(1).cpu()
        true = old if labels is None else (labels if labels.ndim == 1 else labels.argmax(1)).cpu()
        return [
            mark(each, old[true == each] == each, new[true == each] == each)
            for each in true.unique().tolist()
        ]
    if isinstance(family, Bernoulli):
        old, new = before.cpu() > 0, after[:, : before.shape[1]].cpu() > 0
        true = old if labels is None else labels.cpu().reshape(old.shape) >= 0.5
        # Of several labels most are absent, and those that all agree on would drown the rest.
        counted = (true | old | new).any(0) | (old.shape[1] == 1)
        return [
            mark(each, (old == true)[:, each], (new == true)[:, each])
            for each in counted.nonzero().flatten().tolist()
        ]
    return []
