"""Tensors and one JSON document, sealed with a checksum, as a mapping and as a safetensors file."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from layerkeep.system.batched import each_present
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.files import atomic_write
from layerkeep.system.on_demand import present
from layerkeep.system.sharding.shards import as_whole

FORMAT = 3
"""The one that is written, and the newest that can be read."""

DOCUMENT, _CHECKSUM = "layerkeep.document", "layerkeep.sha256"


def on_the_cpu(tensor: Tensor) -> Tensor:
    return present(tensor.detach()).to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()


def seal(
    document: Mapping[str, Any], tensors: Mapping[str, Tensor], copy: Callable[[Tensor], Tensor] | None = None
) -> dict[str, Tensor]:
    """The document is a tensor too, so any checkpoint format can carry the result."""
    pairs = tensors.items() if copy else each_present(tensors)
    state = {name: (copy or on_the_cpu)(tensor) for name, tensor in pairs}
    state[DOCUMENT] = _from_bytes(json.dumps(document).encode())
    state[_CHECKSUM] = _from_bytes(_checksum(state))
    return state


def unseal(
    state: Mapping[str, Tensor], source: str, copy: Callable[[Tensor], Tensor] = torch.clone
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not isinstance(state, Mapping) or not all(
        isinstance(state.get(key), Tensor) for key in (DOCUMENT, _CHECKSUM)
    ):
        raise LayerkeepError(
            f"{source} is not a Keeper's state. Give what keeper.save() or keeper.state_dict() made."
        )
    damaged = LayerkeepError(f"{source} is damaged: its checksum does not match. Restore it from a copy.")
    try:
        document = json.loads(bytes(_as_bytes(state[DOCUMENT])))
        version = int(document["format"])
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise damaged from error
    if version > FORMAT:
        raise LayerkeepError(
            f"{source} has format {version}, newer than the {FORMAT} that this layerkeep reads. "
            "Upgrade layerkeep."
        )
    if not all(isinstance(tensor, Tensor) for tensor in state.values()):
        raise damaged
    if _checksum(state) != checksum_of(state):
        raise damaged
    with torch.inference_mode(False):
        return document, {
            name: as_whole(copy(tensor))
            for name, tensor in state.items()
            if name not in (DOCUMENT, _CHECKSUM)
        }


def checksum_of(state: Mapping[str, Tensor]) -> bytes:
    """As it was sealed."""
    return bytes(_as_bytes(state[_CHECKSUM]))


def write_state(state: dict[str, Tensor], path: str | os.PathLike[str]) -> None:
    try:
        with atomic_write(Path(path)) as temporary:
            save_file(state, temporary, metadata={"format": "pt", "layerkeep.format": str(FORMAT)})
    except (OSError, SafetensorError) as error:
        raise LayerkeepError(
            f"The state could not be written to {path}: {error}. Any earlier file there is intact. "
            "Check the folder and the free space, and save again."
        ) from error


def read_state(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    if (Path(path) / ".metadata").is_file():
        raise LayerkeepError(
            f"{path} was written by torch.distributed.checkpoint, whose index is a pickle and can run code. "
            "If you trust it, give torch.distributed.checkpoint.FileSystemReader(path) in its place."
        )
    if not Path(path).is_file():
        raise LayerkeepError(f"There is no state file at {path}. Give the path that keeper.save() wrote.")
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise LayerkeepError(
            f"{path} is truncated or not a safetensors file ({error}). "
            "Give a file that keeper.save() wrote, or restore it from a copy."
        ) from error


def _checksum(state: Mapping[str, Tensor]) -> bytes:
    digest = hashlib.sha256()
    for name, tensor in each_present({name: state[name] for name in sorted(state.keys() - {_CHECKSUM})}):
        digest.update(json.dumps([name, list(tensor.shape)]).encode())
        digest.update(_as_bytes(tensor))
    return digest.digest()


def _as_bytes(tensor: Tensor) -> memoryview:
    return present(as_whole(tensor.detach())).cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _from_bytes(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
