"""Weights that a model does not hold: they are read or computed whenever it uses them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from layerkeep.system.errors import LayerkeepError
from layerkeep.system.on_demand import OnDemand, Store, present, store_of


@dataclass(eq=False)
class Computed(Store):
    make: Callable[[], Tensor]
    """Gives the content on any device, and in any type."""
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def like(cls, tensor: Tensor, make: Callable[[], Tensor], device: torch.device | None = None) -> OnDemand:
        store = cls(make, device or tensor.device, tensor.dtype)
        return OnDemand(store, torch.empty(tensor.shape, dtype=store.dtype, device="meta"), store.device)

    @classmethod
    def read(cls, stores: Sequence[Self]) -> list[Tensor]:
        with torch.no_grad():
            return [store.make().to(store.device, store.dtype).contiguous() for store in stores]

    def write(self, whole: Tensor) -> None:
        raise LayerkeepError(
            "The model writes to a weight that is not in memory. Load it without offloading."
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class InFile(Computed):
    """Of one of several models, each of which may be fetched whole while it is that model's turn."""


def is_computed(tensor: Tensor | None) -> bool:
    return tensor is not None and isinstance(store_of(tensor), Computed)


def assign(tensor: Tensor, value: Tensor) -> None:
    """As `tensor.data = value.to(tensor)`. A computed tensor stays so."""
    if not isinstance(tensor, OnDemand):
        tensor.data = present(value).to(tensor)
    elif (value.device, value.dtype) == (tensor.device, tensor.dtype) and (store := store_of(value)):
        tensor.store = store
    else:
        tensor.store = Computed(lambda: present(value), tensor.device, tensor.dtype)


def swap(model: nn.Module, contents: Mapping[int, Tensor]) -> None:
    """New parameters with `contents`, in every place of the parameters that have those ids."""
    made: dict[int, tuple[Tensor, nn.Parameter]] = {}  # the old ones stay alive, or their ids could recur
    for module in model.modules():
        for name, old in list(module._parameters.items()):
            if old is not None and id(old) in contents:
                new = nn.Parameter(contents[id(old)], old.requires_grad)
                module._parameters[name] = made.setdefault(id(old), (old, new))[1]


def make_real(model: nn.Module, parameters: Iterable[Tensor]) -> None:
    """Those that are computed give way to plain parameters, with storage of their own."""
    swap(model, {id(each): each.detach().clone() for each in parameters if is_computed(each)})


def is_same_memory(one: Tensor, other: Tensor) -> bool:
    if isinstance(one, OnDemand) or isinstance(other, OnDemand):
        return store_of(one) is not None and store_of(one) is store_of(other)
    return one.device == other.device and one.dtype == other.dtype and one.is_set_to(other)


def same_values(one: Tensor, other: Tensor) -> bool:
    """In the type of `other`. Two views of one content are not read."""
    return is_same_memory(one, other) or one.to(other).equal(other)
