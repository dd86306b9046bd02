"""Leaving a loaded model's weights in its checkpoint's files, so that many take the memory of one."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from layerkeep.calling.shelf import Shelf
from layerkeep.system.computed import InFile, swap
from layerkeep.system.extras import library

_COMPARED_FIRST = 8


def files_of(source: str) -> list[Path]:
    """Of a checkpoint that has been loaded: a file, a folder, or a name on the Hub."""
    path = Path(source)
    if not path.exists():
        path = Path(library("huggingface_hub", "hf").hf_hub_download(source, "config.json")).parent
    return sorted(path.glob("*.safetensors")) if path.is_dir() else [path]


def leave_in_files(model: nn.Module, files: Iterable[Path], device: torch.device) -> None:
    """`model` is on the CPU. Afterwards it runs on `device`, and reads each matrix when it uses it.

    Libraries rename weights as they load them, so each is found by its content. One that they rearranged, as
    they do experts, is in no file, and goes to a temporary one.
    """
    stored: dict[Hashable, list[Callable[[], Tensor]]] = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                if (tensor := opened.get_tensor(key)).is_floating_point():
                    stored.setdefault(_mark(tensor), []).append(partial(_read, file, key))
    shelf, contents = Shelf(InFile), {}
    for module in model.modules():
        # A recurrent layer keeps a list of its own weights.
        for value in () if isinstance(module, nn.RNNBase) else module.parameters(recurse=False):
            if value.ndim > 1 and value.is_floating_point() and id(value) not in contents:
                alike = (read for read in stored.get(_mark(value), ()) if read().to(value).equal(value))
                read = next(alike, None)
                contents[id(value)] = (
                    InFile.like(value, read, device) if read else shelf.keep(value.data, device)
                )
    swap(model, contents)
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (Tensor, nn.Parameter):
            # A copy, since the least of them would keep the whole file mapped.
            tensor.data = tensor.data.to(device, copy=True)


def _mark(tensor: Tensor) -> Hashable:
    return tensor.shape, tuple(tensor.detach().flatten()[:_COMPARED_FIRST].bfloat16().tolist())


def _read(file: Path, key: str) -> Tensor:
    with safe_open(file, "pt") as opened:
        tensor: Tensor = opened.get_tensor(key)
    return tensor
