"""A Keeper's state on its way out and in. A sharded one is the same state, with each tensor in slices."""

import os
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from layerkeep.protection import state, state_file
from layerkeep.protection.protector import Protector
from layerkeep.system.batched import each_present
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.on_demand import store_of
from layerkeep.system.sharding.checkpoints import read_beside
from layerkeep.system.sharding.shards import Layout, Shard, is_distributed


def sealed(protector: Protector, whole: bool | None) -> dict[str, Tensor]:
    """On the CPU. For a sharded model the tensors are DTensors, unless they are asked for `whole`."""
    with protector.guarding("copying the state"):
        encoded, mesh = _encoded(protector, is_shared=False), protector.binding.placement.mesh
        if mesh is None or (_is_under_accelerate() if whole is None else whole):
            return state_file.seal(*encoded)
        return state_file.seal(*encoded, partial(_in_slices, mesh))


def write(protector: Protector, path: str | os.PathLike[str], is_shared: bool) -> None:
    """Of the ranks that share a state, only the first holds it whole, and writes it."""
    with protector.guarding("saving the state"):
        (document, tensors), is_first = _encoded(protector, is_shared), protector.ranks.rank == 0
        if is_first:
            state_file.write_state(state_file.seal(document, tensors), path)
            return
        for _ in each_present(tensors):  # the first rank needs this one's slices
            pass


def read(protector: Protector, source: Any) -> dict[str, Tensor]:
    """From a path, or from a reader of torch.distributed.checkpoint."""
    if isinstance(source, str | os.PathLike):
        return state_file.read_state(source)
    return read_beside(source, state_file.DOCUMENT, protector.binding.placement.mesh)


def opened(protector: Protector, tensors: Mapping[str, Tensor], source: str, key: str | None) -> state.State:
    keys = [each for each in (key, *(probes.key for probes in protector.memory.probes.values())) if each]
    if (mesh := protector.binding.placement.mesh) is None:
        return state.decode(*state_file.unseal(tensors, source), source, keys)
    document, sliced = state_file.unseal(tensors, source, partial(_in_slices, mesh))
    if len(set(protector.ranks.gather(state_file.checksum_of(tensors)))) > 1:
        raise LayerkeepError(f"{source} differs between the ranks. Load the same state on each.")
    return state.decode(document, sliced, source, keys)


def _encoded(protector: Protector, is_shared: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
    grown = protector.binding.grown_shapes(protector.memory)
    return state.encode(
        state.State(protector.settings, protector.memory, protector.training, grown), is_shared
    )


def _in_slices(mesh: Any, tensor: Tensor) -> Tensor:
    if is_distributed(tensor):
        return tensor.clone()
    if not tensor.ndim or not tensor.numel():
        return state_file.on_the_cpu(tensor)
    if isinstance(store := store_of(tensor), Shard):
        layout, local = store.layout, store.local
    else:
        layout = Layout.even(mesh, tensor.shape)
        local = layout.own(tensor)
    return layout.distributed(state_file.on_the_cpu(local)).cpu()


def _is_under_accelerate() -> bool:
    """`register_for_checkpointing` asks every rank for its state, and writes only the first one's."""
    return "accelerate.state" in sys.modules and bool(sys.modules["accelerate.state"].is_initialized())
