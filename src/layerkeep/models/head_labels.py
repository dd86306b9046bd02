"""Which output of a trained head each of the data's classes is."""

from collections.abc import Sequence

import torch
from torch import Tensor

from layerkeep.data.examples import Examples
from layerkeep.data.readers.label_doubts import spelling_key
from layerkeep.system.errors import LayerkeepError

_NO_COINCIDENCE = 100  # classes, as many in the data as in the head


def labels_for_head(
    examples: Examples, outputs: int, names: Sequence[str], is_published: bool
) -> Tensor | None:
    """None if the head is one for other classes. `names` are those of its outputs, if it has any."""
    labels, count, own = examples.required_labels(), examples.classes, examples.class_names
    if count is None or labels.ndim > 1 or outputs == 1:
        return labels
    if not own:
        # Any data set counts its own classes from 0, so only gaps show that the numbers are the head's.
        if count >= outputs or len(labels.unique()) < count:
            return labels
        if examples.standardized:  # a built-in set
            return None
        raise unmatched(examples, outputs)
    by_name, by_number = _places(own, names), _places(own, list(map(str, range(outputs))))
    if None not in by_name:
        return torch.tensor(by_name)[labels]
    if None not in by_number:
        if count == outputs and by_number != list(range(count)):  # training may have sorted 10 before 2
            raise unmatched(examples, outputs)
        return torch.tensor(by_number)[labels]
    if count == outputs and (not names or count >= _NO_COINCIDENCE):
        return labels if all(place in (None, at) for at, place in enumerate(by_name)) else None
    if names or is_published:
        return None
    raise unmatched(examples, outputs)


def unmatched(examples: Examples, outputs: int) -> LayerkeepError:
    return LayerkeepError(
        f"Cannot tell which of the model's {outputs} outputs the data's {examples.classes} classes are. "
        "Name each class as the model does, or by its output's number, as in 003. If the labels are numbers, "
        "list those names in classes.txt beside the data, one a line."
    )


def _places(wanted: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Of each wanted name: spelled exactly so, or else nearly. None unless there is just one."""
    exact, near = dict[str, int | None](), dict[str, int | None]()
    for place, name in enumerate(names):
        for known, key in ((exact, name), (near, spelling_key(name))):
            known[key] = None if key in known else place
    return [exact.get(name, near.get(spelling_key(name))) for name in wanted]
