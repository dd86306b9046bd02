"""Names of parameters and modules that stay the same under torch.compile, checkpoint_wrapper and DDP."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch.distributed as dist
from torch import nn

from layerkeep.system.errors import LayerkeepError

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
# The children of checkpoint_wrapper and of torch.compile, either of which fully_shard may be called on.
_WRAPPED = ("_checkpoint_wrapped_module", "_orig_mod")
GATHERED = "_layerkeep_gathered"
"""Marks the modules of a sharded model while that runs as a plain one."""

_REFUSED_TYPES = {
    "FullyShardedDataParallel": "FSDP1 (FullyShardedDataParallel)",
    "DeepSpeedEngine": "DeepSpeed",
}
_USE_FSDP2 = "Shard it with FSDP2 (fully_shard) alone, or use DistributedDataParallel."


def unwrap(model: nn.Module) -> nn.Module:
    """The user's own module inside any compile and data-parallel wrappers."""
    while True:
        if isinstance(model, _PARALLEL):
            model = model.module
        elif type(model).__name__ == "OptimizedModule":
            model = next(model.children())
        else:
            return model


def named_modules(model: nn.Module, sharded: bool = False) -> dict[str, nn.Module]:
    """Every module once, in registration order, without the wrappers' share of its name.

    Args:
        sharded: Whether the caller can handle FSDP2. Every other kind of sharding is refused in any case.
    """
    return dict(_walk(model, sharded))


def named_parameters(model: nn.Module, sharded: bool = False) -> dict[str, nn.Parameter]:
    """Every parameter once (a tied one under its first name), frozen ones included."""
    found: dict[int, tuple[str, nn.Parameter]] = {}
    for prefix, module in _walk(model, sharded):
        # After a forward pass without a backward one, FSDP may have left gathered copies in their places.
        if _is_fsdp(module):
            module.reshard()  # type: ignore[operator]
        for name, parameter in _own(module, "_parameters"):
            if parameter is None or id(parameter) in found:
                continue
            if type(parameter) is not nn.Parameter or "ds_id" in vars(parameter):
                _check_sharding(parameter, module)
            found[id(parameter)] = f"{prefix}.{name}" if prefix else name, parameter
    return dict(found.values())


def fsdp_modules(model: nn.Module) -> list[Any]:
    """Those on which `fully_shard` was called, unless the model runs as a plain one at present."""
    return [module for _, module in _walk(model, sharded=True) if _is_fsdp(module)]


def without_wrappers(name: str) -> str:
    """For torch's own names, and those in a state of the first release, which have a wrapper's share."""
    return ".".join(step for step in name.split(".") if step not in _WRAPPED)


def _walk(model: nn.Module, sharded: bool) -> Iterable[tuple[str, nn.Module]]:
    """A wrapper may come too, before the module inside and under the same name."""
    if not isinstance(model, nn.Module):
        raise LayerkeepError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    found: dict[int, tuple[str, nn.Module]] = {}
    _collect(model, "", found, None if sharded else False)
    return found.values()


def _collect(
    module: nn.Module, name: str, found: dict[int, tuple[str, nn.Module]], under_fsdp: bool | None
) -> None:
    """`under_fsdp` is None where that may yet come, and False where it is refused."""
    module = unwrap(module)
    if id(module) in found:
        return
    if kind := _refused_kind(type(module)):  # type: ignore[arg-type]
        raise _unsupported(kind)
    # A module inside FSDP has this mark, whichever version it is.
    if "_is_fsdp_managed_module" in vars(module) and GATHERED not in vars(module) and not under_fsdp:
        if under_fsdp is False:
            raise LayerkeepError(
                "The model is sharded (FSDP), which only Keeper and self_generated support. For this call, "
                "load it whole on one process, or use DistributedDataParallel."
            )
        if not _is_fsdp(module):
            raise LayerkeepError(
                f"{name or 'The model'} lies inside FSDP1, or is only a part of what fully_shard "
                f"was called on. Give the whole model. {_USE_FSDP2}"
            )
        under_fsdp = True
    found[id(module)] = name, module
    for child_name, child in _own(module, "_modules"):
        if child is not None:
            path = f"{name}.{child_name}" if name else child_name
            _collect(child, name if child_name in _WRAPPED else path, found, under_fsdp)


def _own(module: nn.Module, registry: str) -> Iterable[tuple[str, Any]]:
    """The model is walked at every step, and torch's generators take twice as long as its private dicts."""
    if type(members := vars(module).get(registry)) is dict:
        return members.items()
    return module.named_children() if registry == "_modules" else module.named_parameters(recurse=False)


def _check_sharding(parameter: Any, module: nn.Module) -> None:
    if "ds_id" in vars(parameter):
        raise _unsupported("DeepSpeed")
    if "DTensor" not in _class_names(type(parameter)):  # type: ignore[arg-type]
        return
    mesh, placements = parameter.device_mesh, parameter.placements
    if "_is_fsdp_managed_module" not in vars(module) or (mesh.ndim > 1 and not placements[0].is_replicate()):
        raise _unsupported("tensor parallelism")
    if mesh.ndim > 1 or not placements[0].is_shard() or mesh.size() != dist.get_world_size():
        raise _unsupported("HSDP, or another mesh than one of all the ranks")
    if parameter.device.type not in (mesh.device_type, "meta"):
        raise _unsupported("FSDP's CPU offload")


def _unsupported(kind: str) -> LayerkeepError:
    return LayerkeepError(f"The model uses {kind}, which layerkeep does not support. {_USE_FSDP2}")


def _is_fsdp(module: nn.Module) -> bool:
    return "FSDPModule" in _class_names(type(module)) and GATHERED not in vars(module)  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _refused_kind(kind: type) -> str | None:
    return next((text for name, text in _REFUSED_TYPES.items() if name in _class_names(kind)), None)


@lru_cache(maxsize=256)
def _class_names(kind: type) -> frozenset[str]:
    # By name, because importing FSDP is slow and DeepSpeed is not a dependency.
    return frozenset(base.__name__ for base in kind.__mro__)
