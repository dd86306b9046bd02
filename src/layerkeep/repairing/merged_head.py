"""The output layer of a merge of classifiers, which has every class of every tuning once."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from layerkeep.assessing.kinship import are_related
from layerkeep.kinds.classifier import class_names, name_classes
from layerkeep.repairing.solve import Blend


class MergedHead:
    """Outputs are one class if they have one name, or if they have none and come from one row of the base."""

    def __init__(
        self, path: str, base_weight: Tensor | None, base_names: list[str] | None, models: Sequence[nn.Module]
    ) -> None:
        self.path = path
        self._layers: list[Any] = [model.get_submodule(path) for model in models]
        self._rows = [
            {key: row for row, key in enumerate(_keys(number, model, layer.weight, base_weight, base_names))}
            for number, (model, layer) in enumerate(zip(models, self._layers, strict=True), 1)
        ]
        self._classes = list(dict.fromkeys(key for rows in self._rows for key in rows))

    @property
    def is_shared(self) -> bool:
        """Whether all tunings have the same classes in the same order, as in any other layer."""
        return all(list(rows) == self._classes for rows in self._rows)

    @contextmanager
    def seen_by(self, tuning: int, model: nn.Module) -> Iterator[None]:
        """Within the block, `model` gives only that tuning's classes, in its order."""
        places = [self._classes.index(key) for key in self._rows[tuning]]
        with model.get_submodule(self.path).register_forward_hook(lambda _, __, logits: logits[..., places]):
            yield

    def install(self, model: Any, moments: Sequence[Tensor] | None) -> None:
        """A class is solved among the tunings that have it, or without moments averaged among them."""
        layer = model.get_submodule(self.path)
        has_bias = layer.bias is not None
        matrices = [
            torch.cat([own.weight.data, own.bias.data[:, None]], 1) if has_bias else own.weight.data
            for own in self._layers
        ]
        by_owners: dict[tuple[int, ...], list[int]] = {}
        for place, key in enumerate(self._classes):
            owners = tuple(number for number, rows in enumerate(self._rows) if key in rows)
            by_owners.setdefault(owners, []).append(place)
        joined = matrices[0].new_empty(len(self._classes), matrices[0].shape[1])
        for owners, places in by_owners.items():
            parts = [matrices[n][[self._rows[n][self._classes[place]] for place in places]] for n in owners]
            if moments is None:
                joined[places] = torch.stack([part.to(joined) for part in parts]).mean(0)
            else:
                blend = Blend([moments[n] for n in owners], [1.0] * len(owners), has_bias)
                joined[places] = blend.matrix(parts).to(joined)
        layer.weight.data, layer.out_features = joined[:, : layer.in_features].contiguous(), len(joined)
        if has_bias:
            layer.bias.data = joined[:, -1].contiguous()
        name_classes(model, [str(key) for key in self._classes])


def names_in(layer: str | None) -> set[str]:
    return {f"{layer}.{part}".lstrip(".") for part in ("weight", "bias") if layer is not None}


def _keys(
    number: int, model: nn.Module, weight: Tensor, base_weight: Tensor | None, base_names: list[str] | None
) -> list[Hashable]:
    names = class_names(model)
    if names and len(set(names)) == len(weight):
        return list(names)
    inherited = 0
    if base_weight is not None and len(weight) >= len(base_weight):
        is_kept = len(weight) == len(base_weight) or are_related([(base_weight, weight)])
        inherited = len(base_weight) * is_kept
    kept = base_names if base_names and len(base_names) == inherited else map(str, range(inherited))
    return [*kept, *(f"{number}:{row}" for row in range(inherited, len(weight)))]
