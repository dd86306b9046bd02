"""A Keeper's state as a document and named tensors. docs/state-format.md describes both."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor

from layerkeep.curvature.blocks import Block
from layerkeep.curvature.eigenbasis import Eigenbasis
from layerkeep.curvature.uses import MatrixShape
from layerkeep.layers import Layer
from layerkeep.protection.memory import Memory, Task
from layerkeep.protection.progress import Progress
from layerkeep.protection.settings import Settings
from layerkeep.protection.terms import Term


def encode(
    settings: Settings, memory: Memory, progress: Progress, grown: Mapping[str, Sequence[int]]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tensors = {f"path_score/{name}": score for name, score in memory.path_scores.items()}
    for term in memory.terms:
        parts = {
            "anchor": term.anchor,
            "values": term.values,
            "undecayed": term.undecayed,
            "centre": term.blend,
        }
        if term.basis:
            parts |= {"left": term.basis.left, "right": term.basis.right}
        tensors |= {f"{kind}/{term.names[0]}": part for kind, part in parts.items() if part is not None}
    for kind, running in progress.tensors.items():
        tensors |= {f"progress/{kind}/{name}": tensor for name, tensor in running.items()}
    document = {
        "settings": settings.to_json(),
        "tasks": [asdict(task) for task in memory.tasks],
        "layers": [
            {"name": layer.name, "depth": layer.depth, "parameters": layer.parameters}
            for layer in memory.layers
        ],
        "terms": [_describe(term) for term in memory.terms],
        "relative_eigenvalues": memory.relative_eigenvalues,
        "batchnorms": memory.batchnorms,
        "frozen": memory.frozen,
        "drift_factor": memory.drift_factor,
        "progress": {
            "steps": progress.steps,
            "steps_since_pull": progress.steps_since_pull,
            "strength": progress.strength,
            "rates": progress.rates,
        },
    }
    return document | ({"grown": grown} if grown else {}), tensors


def decode(document: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> tuple[Settings, Memory, Progress]:
    progress, path_scores = Progress(**document["progress"]), {}
    for key, tensor in tensors.items():
        section, _, name = key.partition("/")
        if section == "progress":
            kind, _, name = name.partition("/")
            progress.of_kind(kind)[name] = tensor
        elif section == "path_score":
            path_scores[name] = tensor
    memory = Memory(
        tasks=[Task(**task) for task in document["tasks"]],
        layers=[
            Layer(layer["name"], layer["depth"], tuple(layer["parameters"])) for layer in document["layers"]
        ],
        terms=[_term(description, tensors) for description in document["terms"]],
        relative_eigenvalues=document["relative_eigenvalues"],
        batchnorms=document["batchnorms"],
        frozen=document["frozen"],
        path_scores=path_scores,
        drift_factor=document["drift_factor"],
    )
    return Settings.from_json(document["settings"]), memory, progress


def _describe(term: Term) -> dict[str, Any]:
    block = term.block and {"shape": term.block.shape, **term.block.matrix._asdict()}
    return {"parameters": term.names, "block": block, "offset": term.offset}


def _term(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Term:
    names = tuple(description["parameters"])
    name = names[0]
    term = Term(
        names,
        tensors[f"anchor/{name}"],
        tensors[f"values/{name}"],
        undecayed=tensors.get(f"undecayed/{name}"),
        blend=tensors.get(f"centre/{name}"),
        offset=description["offset"],
    )
    if block := description["block"]:
        term.block = Block(names, tuple(block["shape"]), MatrixShape(block["groups"], block["transposed"]))
        term.basis = Eigenbasis(tensors[f"left/{name}"], tensors[f"right/{name}"])
    return term
