"""`Knowledge` in a model folder, as docs/reference/folder-formats.md describes it."""

from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors.torch import load_file, save_file
from torch import Tensor

from layerkeep.apps.classifier.folder.manifest import shared_beside
from layerkeep.apps.classifier.heads.discriminant import InheritedHead, Pooled
from layerkeep.apps.classifier.heads.forecast import Mistakes
from layerkeep.apps.classifier.heads.moments import Moments
from layerkeep.apps.classifier.heads.statistics import Labels, Statistics
from layerkeep.apps.classifier.learning.knowledge import Knowledge
from layerkeep.apps.classifier.learning.reservoir import Reservoir

_INDEX, _TENSORS = "knowledge.json", "knowledge.safetensors"
_FINGERPRINTS = ("fingerprints", "earlier_fingerprints")

StoredMoments = dict[str, Moments]
"""By the shared file that holds them."""


class _Group(BaseModel):
    labels: Labels
    count: int
    freedom: int
    file: str
    mistakes: Mistakes


class _Index(BaseModel):
    blocks: tuple[int, ...]
    groups: list[_Group]
    former_names: dict[str, str]


def save_knowledge(knowledge: Knowledge, place: Path, stored: StoredMoments) -> StoredMoments:
    """Moments that are among those `stored` are not written again. Returns all that the version uses."""
    statistics, groups, used = knowledge.statistics, [], {}
    files = {id(moments): file for file, moments in stored.items()}
    for number, (labels, moments) in enumerate(statistics.groups.items()):
        if (file := files.get(id(moments))) is None:
            file = f"{place.name}/class-{number}.safetensors"
            _save({"mean": moments.mean, "axes": moments.axes.float()}, shared_beside(place) / file)
        used[file], mistakes = moments, knowledge.mistakes.get(labels, Mistakes())
        groups.append(
            _Group(labels=labels, count=moments.count, freedom=moments.freedom, file=file, mistakes=mistakes)
        )
    index = _Index(blocks=statistics.blocks, groups=groups, former_names=dict(knowledge.former_names))
    (place / _INDEX).write_text(index.model_dump_json(indent=2) + "\n", encoding="utf-8")

    tensors = {f"memory.{name}": tensor for name, tensor in vars(knowledge.reservoir).items()}
    tensors["checksums"] = torch.tensor([list(each) for each in knowledge.checksums], dtype=torch.uint8)
    for number, labels in enumerate(statistics.groups):
        for name in _FINGERPRINTS:
            own = sorted(getattr(knowledge, name).get(labels, ()))
            tensors[f"{name}.{number}"] = torch.tensor(own, dtype=torch.int64)
    if pooled := statistics.pooled:
        tensors |= {
            "statistics.scatter": pooled.scatter,
            "statistics.freedom": torch.tensor(pooled.freedom),
            "scale": torch.tensor(pooled.scale, dtype=torch.float64),
            "scale_samples": torch.tensor(pooled.scale_samples),
        }
        if pooled.inherited:
            tensors |= {f"inherited.{name}": tensor for name, tensor in vars(pooled.inherited).items()}
    _save(tensors, place / _TENSORS)
    return used


def load_knowledge(place: Path, classes: list[str]) -> tuple[Knowledge, StoredMoments]:
    """`classes` are those of the version's network."""
    tensors = load_file(place / _TENSORS)
    common: dict[str, Any] = {
        "checksums": [bytes(row) for row in tensors["checksums"].tolist()],
        "reservoir": Reservoir(**_under("memory.", tensors)),
    }
    if "statistics.means" in tensors:
        return Knowledge(_of_format_1(tensors, classes), **common), {}
    index = _Index.model_validate_json((place / _INDEX).read_bytes())
    stored = {}
    for group in index.groups:
        own = load_file(shared_beside(place) / group.file)
        stored[group.file] = Moments(group.count, own["mean"].clone(), own["axes"].double(), group.freedom)
    groups = {group.labels: stored[group.file] for group in index.groups}
    for name in _FINGERPRINTS:  # format 2 has only the first
        common[name] = {
            index.groups[int(at)].labels: own.tolist() for at, own in _under(f"{name}.", tensors).items()
        }
    knowledge = Knowledge(
        Statistics(index.blocks, groups, _pooled(tensors)),
        mistakes={group.labels: group.mistakes for group in index.groups},
        former_names=index.former_names,
        **common,
    )
    return knowledge, stored


def _of_format_1(tensors: dict[str, Tensor], classes: list[str]) -> Statistics:
    """It has a mean for each class, and one scatter for all."""
    counts, means = tensors["statistics.counts"], tensors["statistics.means"]
    groups: dict[Labels, Moments] = {
        (name,): Moments.point(int(count), mean.clone())
        for name, count, mean in zip(classes, counts, means, strict=True)
    }
    return Statistics((means.shape[1],), groups, _pooled(tensors))


def _pooled(tensors: dict[str, Tensor]) -> Pooled | None:
    if "statistics.scatter" not in tensors:
        return None
    inherited = None
    if own := _under("inherited.", tensors):
        inherited = InheritedHead(**{"places": torch.arange(len(own["weight"]))} | own)
    scatter, freedom = tensors["statistics.scatter"], int(tensors["statistics.freedom"])
    return Pooled(scatter, freedom, inherited, tensors["scale"].item(), int(tensors["scale_samples"]))


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
