"""A Keeper's state as a document and named tensors. docs/reference/state-format.md describes both."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from torch import Tensor

from layerkeep.adapters.layers import LoraPair
from layerkeep.curvature.fisher.adapted_layers import KroneckerProduct
from layerkeep.curvature.fisher.blocks import Block
from layerkeep.curvature.fisher.eigenbasis import Eigenbasis
from layerkeep.curvature.fisher.factors import Spectrum
from layerkeep.curvature.gradients.factored import MatrixShape
from layerkeep.layers import Layer
from layerkeep.protection.adapter_terms import AdapterTerm, LowRank
from layerkeep.protection.fingerprints import Fingerprint
from layerkeep.protection.memory import ConsolidatedTask, Memory
from layerkeep.protection.probe_state import decode_probes, encode_probes
from layerkeep.protection.settings import KeeperSettings
from layerkeep.protection.state_file import FORMAT
from layerkeep.protection.terms import DiagonalTerm, KroneckerTerm, Term
from layerkeep.protection.training_state import TrainingState
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.out_of_memory import raise_if_out_of_memory


class State(NamedTuple):
    settings: KeeperSettings
    memory: Memory
    progress: TrainingState
    grown: dict[str, tuple[int, ...]]
    """The shapes of the parameters that had outgrown their terms."""
    is_whole: bool = True
    """False where private probes were locked, and no key fitted."""


def encode(state: State, is_shared: bool = False) -> tuple[dict[str, Any], dict[str, Tensor]]:
    settings, memory, progress, grown, _ = state
    tensors = {f"path_score/{name}": score for name, score in memory.path_scores.items()}
    for term in memory.terms:
        parts = {
            "anchor": term.anchor,
            "values": term.values,
            "undecayed": term.undecayed,
            "centre": term.blend,
        }
        if isinstance(term, KroneckerTerm):
            parts |= {"left": term.basis.left, "right": term.basis.right}
        tensors |= {f"{kind}/{term.names[0]}": part for kind, part in parts.items() if part is not None}
    for kind, running in progress.tensors().items():
        tensors |= {f"progress/{kind}/{name}": tensor for name, tensor in running.items()}
    document: dict[str, Any] = {
        "format": FORMAT,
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
        "concert_factor": memory.concert_factor,
        "adapters": [_describe_adapter(term, tensors) for term in memory.adapters],
        "probes": {
            name: encode_probes(probes, f"probes/{number}", tensors, is_shared)
            for number, (name, probes) in enumerate(memory.probes.items())
        },
        "stand_ins": {
            name: encode_probes(probes, f"stand_ins/{number}", tensors)
            for number, (name, probes) in enumerate(memory.stand_ins.items())
        },
        "holds_samples": bool(memory.probes),
        "fingerprints": {name: found._asdict() for name, found in memory.fingerprints.items()},
        "progress": progress.numbers(),
    }
    return document | ({"grown": grown} if grown else {}), tensors


def decode(
    document: Mapping[str, Any], tensors: Mapping[str, Tensor], source: str, keys: Sequence[str] = ()
) -> State:
    """The checksum vouches for the bytes, but not for the tensors' types or for whoever wrote them."""
    try:
        state = _assemble(document, tensors, keys)
        _check(state, tensors)
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise LayerkeepError(f"{source} is damaged: {cause}. Restore it from a copy.") from error
    return state


def _assemble(document: Mapping[str, Any], tensors: Mapping[str, Tensor], keys: Sequence[str]) -> State:
    running: dict[str, dict[str, Tensor]] = {}
    path_scores = {}
    for key, tensor in tensors.items():
        section, _, name = key.partition("/")
        if section == "progress":
            kind, _, name = name.partition("/")
            running.setdefault(kind, {})[name] = tensor
        elif section == "path_score":
            path_scores[name] = tensor
    eigenvalues = document["relative_eigenvalues"]
    probes = {
        name: decode_probes(description, f"probes/{number}", tensors, keys)
        for number, (name, description) in enumerate(document.get("probes", {}).items())
    }
    memory = Memory(
        tasks=[ConsolidatedTask(**task) for task in document["tasks"]],
        layers=[
            Layer(layer["name"], int(layer["depth"]), tuple(layer["parameters"]))
            for layer in document["layers"]
        ],
        terms=[_term(description, tensors) for description in document["terms"]],
        relative_eigenvalues=eigenvalues and {name: float(value) for name, value in eigenvalues.items()},
        batchnorms=list(document["batchnorms"]),
        frozen=list(document["frozen"]),
        path_scores=path_scores,
        drift_factor=float(document["drift_factor"]),
        concert_factor=document.get("concert_factor") and float(document["concert_factor"]),
        adapters=[_adapter(description, tensors) for description in document.get("adapters", [])],
        probes={name: found for name, (found, _) in probes.items() if found.measuring},
        stand_ins={
            name: decode_probes(description, f"stand_ins/{number}", tensors, keys)[0]
            for number, (name, description) in enumerate(document.get("stand_ins", {}).items())
        },
        fingerprints={
            name: Fingerprint(tuple(found["shape"]), list(map(float, found["elements"])))
            for name, found in document.get("fingerprints", {}).items()
        },
    )
    grown = {name: tuple(map(int, shape)) for name, shape in document.get("grown", {}).items()}
    progress = TrainingState.from_stored(document["progress"], running)
    is_whole = all(is_whole for _, is_whole in probes.values())
    return State(KeeperSettings.from_json(document["settings"]), memory, progress, grown, is_whole)


def _check(state: State, tensors: Mapping[str, Tensor]) -> None:
    memory = state.memory
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() and not name.startswith(("probes/", "stand_ins/")):
            raise ValueError(f"{name!r} has the type {tensor.dtype}")
    if state.is_whole and bool(memory.tasks) != bool(memory.has_quadratic or memory.probes):
        raise ValueError("it has tasks without importances, or importances without tasks")
    placed = {name for layer in memory.layers for name in layer.parameters}
    for term in memory.terms:
        if not placed.issuperset(term.names):
            raise ValueError(f"{term.names[0]!r} is in no layer")
        if not _fits(term):
            raise ValueError(f"the tensors of {term.names[0]!r} do not fit each other")
    for adapter in memory.adapters:
        sides = adapter.curvature.outputs, adapter.curvature.inputs
        is_placed = any(layer.name == adapter.layer for layer in memory.layers)
        if not is_placed or tuple(len(side.vectors) for side in sides) != adapter.shape:
            raise ValueError(f"the tensors of {adapter.module!r} do not fit each other")


def _fits(term: Term) -> bool:
    if term.centre.shape != term.anchor.shape or term.curvature.shape != term.values.shape:
        return False
    if not isinstance(term, KroneckerTerm):
        return len(term.names) == 1 and term.values.shape == term.anchor.shape
    groups, outputs, inputs = term.block.size
    return (
        term.anchor.shape == (groups, outputs, inputs)
        and term.basis.left.shape[:-1] == (groups, outputs)
        and term.basis.right.shape[:-1] == (groups, inputs)
        and term.values.shape == (groups, *term.basis.sizes().shape)
    )


def _describe(term: Term) -> dict[str, Any]:
    block = None
    if isinstance(term, KroneckerTerm):
        block = {"shape": term.block.shape, **term.block.matrix._asdict()}
        block |= {"rounded": True} if term.basis.is_rounded else {}
    return {"parameters": term.names, "block": block, "offset": term.offset}


def _term(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Term:
    names = tuple(description["parameters"])
    name = names[0]
    anchor, values = tensors[f"anchor/{name}"], tensors[f"values/{name}"]
    term: Term = DiagonalTerm(names, anchor, values)
    if layout := description["block"]:
        block = Block(names, tuple(layout["shape"]), MatrixShape(layout["groups"], layout["transposed"]))
        basis = Eigenbasis(tensors[f"left/{name}"], tensors[f"right/{name}"], bool(layout.get("rounded")))
        term = KroneckerTerm(names, anchor, values, block, basis)
    term.undecayed, term.blend = tensors.get(f"undecayed/{name}"), tensors.get(f"centre/{name}")
    term.offset = float(description["offset"])
    return term


def _describe_adapter(term: AdapterTerm, tensors: dict[str, Tensor]) -> dict[str, Any]:
    parts: dict[str, Spectrum | LowRank] = {
        "outputs": term.curvature.outputs,
        "inputs": term.curvature.inputs,
        "anchor": term.anchor,
        "last_seen": term.update(term.last_seen).trimmed(),
    }
    for kind, part in parts.items():
        tensors |= {f"adapter/{kind}.{key}/{term.module}": tensor for key, tensor in part._asdict().items()}
    tensors[f"adapter/fingerprint/{term.module}"] = term.fingerprint
    return {"module": term.module, "layer": term.layer, "undecayed": term.undecayed}


def _adapter(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> AdapterTerm:
    module = description["module"]

    def read(kind: str, keys: tuple[str, ...]) -> list[Tensor]:
        return [tensors[f"adapter/{kind}.{key}/{module}"] for key in keys]

    up, down = read("last_seen", LowRank._fields)
    return AdapterTerm(
        module,
        description["layer"],
        KroneckerProduct(*(Spectrum(*read(side, Spectrum._fields)) for side in ("outputs", "inputs"))),
        LowRank(*read("anchor", LowRank._fields)),
        tensors[f"adapter/fingerprint/{module}"],
        float(description["undecayed"]),
        last_seen=[LoraPair(up, down, 1.0)],
    )
