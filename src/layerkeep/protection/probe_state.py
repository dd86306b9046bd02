"""Probes as a piece of a state's document, and named tensors."""

from collections import namedtuple
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from torch import Tensor

from layerkeep.calling.batches import Batch, Entries, join, take_rows
from layerkeep.calling.probes import Probe, Probes
from layerkeep.calling.reference import Reference
from layerkeep.protection.locking import locked, unlocked
from layerkeep.protection.task_probes import TaskProbes
from layerkeep.system.batched import each_present
from layerkeep.system.errors import LayerkeepError


def encode_probes(
    probes: TaskProbes, prefix: str, tensors: dict[str, Tensor], is_shared: bool = False
) -> dict[str, Any]:
    """Adds to `tensors` under names that start with `prefix`. If `is_shared`, private probes are locked."""
    if is_shared and probes.key:
        public, whole = probes.public, dict[str, Tensor]()
        if len(public.measuring) + len(public.training) < len(probes.measuring) + len(probes.training):
            tensors[f"{prefix}/locked"] = locked(encode_probes(probes, prefix, whole), whole, probes.key)
        probes = public
    return {
        "key": probes.key,
        "needs_forward": probes.needs_forward,
        "measuring": _encode(probes.measuring.whole(), f"{prefix}/measuring", tensors),
        "training": _encode(probes.training.whole(), f"{prefix}/training", tensors),
    }


def decode_probes(
    document: Mapping[str, Any], prefix: str, tensors: Mapping[str, Tensor], keys: Iterable[str]
) -> tuple[TaskProbes, bool]:
    """And whether they are whole, which they are not if they were locked and no key fits."""
    tensors = dict(
        each_present({name: each for name, each in tensors.items() if name.startswith(f"{prefix}/")})
    )
    lock = tensors.get(f"{prefix}/locked")
    opened = None if lock is None else unlocked(lock, keys)
    document, tensors = opened or (document, tensors)
    measuring, training = (
        _decode(document[role], f"{prefix}/{role}", tensors) for role in ("measuring", "training")
    )
    probes = TaskProbes(measuring, training, bool(document["needs_forward"]), document.get("key"))
    return probes, lock is None or opened is not None


def _encode(probes: Probes, prefix: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    batches = []
    for number, (_, run) in enumerate(groupby(probes.members, key=lambda probe: probe.kind)):
        members, name = list(run), f"{prefix}/{number}"
        reference = Reference.joined([probe.reference for probe in members])
        tensors |= {f"{name}/{key}": part for key, part in reference._asdict().items() if part is not None}
        layout = _layout(join([probe.batch for probe in members]), f"{name}/batch", tensors)
        rows, private = zip(
            *((len(each.reference.outputs), each.is_private) for each in members), strict=True
        )
        batches.append({"batch": layout, "rows": rows, "private": private})
    return {"most_elements": probes.most_elements, "batches": batches}


def _decode(document: Mapping[str, Any], prefix: str, tensors: Mapping[str, Tensor]) -> Probes:
    members = []
    for number, entry in enumerate(document["batches"]):
        name, batch = f"{prefix}/{number}", _rebuilt(entry["batch"], tensors)
        references = Reference(tensors[f"{name}/outputs"], tensors.get(f"{name}/classes")).split(
            entry["rows"]
        )
        private = entry.get("private", [False] * len(references))
        members += [Probe(take_rows(batch, [row]), each, private[row]) for row, each in enumerate(references)]
    return Probes(members, int(document["most_elements"]))


def _layout(part: Batch, name: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    if isinstance(part, Tensor):
        tensors[name] = part
        return {"tensor": name}
    if part is None or isinstance(part, str | int | float):
        return {"value": part}
    if not isinstance(part, Mapping | tuple | list):
        raise LayerkeepError(
            f"Probes are saved with the state, and their batches hold a {type(part).__name__}, which cannot "
            "be saved. Give batches of tensors, numbers and strings."
        )
    values = part.values() if isinstance(part, Mapping) else part
    parts = [_layout(value, f"{name}.{place}", tensors) for place, value in enumerate(values)]
    if isinstance(part, Mapping):
        return {"mapping": parts, "keys": list(part)}
    return (
        {"list": parts, "by_sample": isinstance(part, Entries)}
        if isinstance(part, list)
        else {"tuple": parts, "keys": getattr(part, "_fields", None)}
    )


def _rebuilt(layout: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Batch:
    if "tensor" in layout:
        return tensors[layout["tensor"]]
    if "value" in layout:
        return layout["value"]
    kind = next(kind for kind in ("mapping", "list", "tuple") if kind in layout)
    parts = [_rebuilt(part, tensors) for part in layout[kind]]
    if kind == "mapping":
        return dict(zip(layout["keys"], parts, strict=True))
    if kind == "tuple" and layout["keys"]:
        return namedtuple("Batch", layout["keys"])(*parts)
    if layout.get("by_sample"):
        return Entries(parts)
    return parts if kind == "list" else tuple(parts)
