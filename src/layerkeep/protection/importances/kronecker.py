"""The Fisher's block for each linear layer and convolution, in a Kronecker eigenbasis."""

from collections.abc import Mapping

from torch import Tensor, nn

from layerkeep.adapters.layers import lora_pairs
from layerkeep.adapters.names import other_spelling
from layerkeep.calling.measuring import unfrozen
from layerkeep.curvature.fisher.adapted_layers import measure_adapted_layers
from layerkeep.curvature.fisher.blocks import Block
from layerkeep.curvature.fisher.diagonal import every_label
from layerkeep.curvature.fisher.eigenbasis import Eigenbasis
from layerkeep.curvature.fisher.kronecker import BlockCurvature, measure_blocks, random_signs, with_floor
from layerkeep.curvature.gradients.sample_gradients import Signal
from layerkeep.protection.adapter_terms import AdapterTerm
from layerkeep.protection.importances.registry import FinishedTask, importance
from layerkeep.protection.terms import DiagonalTerm, KroneckerTerm, Term, snapshot
from layerkeep.system.wrappers import named_modules


@importance("kronecker", default_strength=3.0, is_curvature=True, takes_exact=True)
def kronecker_fisher(finished: FinishedTask) -> list[Term]:
    signal = every_label if finished.task.exact else random_signs(finished.task.seed)
    owners = {name: layer.name for layer in finished.layers for name in layer.parameters}
    adapted = _adapted_layers(finished)
    if adapted:
        finished.adapters = _adapter_terms(finished, adapted, signal, owners)
    in_adapters = {id(part) for layer in adapted.values() for pair in lora_pairs(layer) for part in pair[:2]}

    old, parameters = finished.earlier.terms, finished.parameters
    # A block is measured whole, also when its weight or its bias has been frozen since.
    members = [[parameters[name] for name in term.names] for term in old]
    in_use = [parts for parts in members if any(part.requires_grad for part in parts)]
    with unfrozen(part for parts in in_use for part in parts):
        others = {name: value for name, value in finished.trainable.items() if id(value) not in in_adapters}
        if not others:
            return []
        diagonal_terms, block_terms = [], []
        for blocks, diagonals in measure_blocks(
            finished.objective,
            finished.data,
            finished.placement.turns(others),
            signal,
            [
                BlockCurvature(term.block, term.basis, term.curvature)
                for term in old
                if isinstance(term, KroneckerTerm)
            ],
            may_join=lambda weight, bias: owners[weight] == owners[bias],
            diagonal={term.names[0] for term in old if isinstance(term, DiagonalTerm)},
        ):
            diagonal_terms += finished.diagonal_terms(diagonals)
            block_terms += [finished.at_rest(_block_term(finished, *block)) for block in blocks]
            del blocks, diagonals
    return diagonal_terms + block_terms


def _block_term(finished: FinishedTask, block: Block, basis: Eigenbasis, values: Tensor) -> Term:
    anchor = snapshot(block.pack([finished.parameters[name] for name in block.names]))
    values = values if finished.task.exact else with_floor(basis, values)
    return KroneckerTerm(block.names, anchor, values, block, basis)


def _adapted_layers(finished: FinishedTask) -> dict[str, nn.Module]:
    """The layers with a trainable adapter. Factors that already have terms of their own keep those.

    A blend of each task's own anchor would not stay of low rank, so then all factors get such terms.
    """
    taken = {id(finished.parameters[name]) for term in finished.earlier.terms for name in term.names}
    known = {term.module for term in finished.earlier.adapters}
    layers = {}
    for path, layer in named_modules(finished.objective.model).items():
        factors = [part for pair in lora_pairs(layer) for part in (pair.up, pair.down)]
        path = other_spelling(path) if other_spelling(path) in known else path
        is_free = taken.isdisjoint(map(id, factors)) and (path in known or not finished.own_anchors)
        if is_free and any(part.requires_grad for part in factors):
            layers[path] = layer
    return layers


def _adapter_terms(
    finished: FinishedTask, layers: Mapping[str, nn.Module], signal: Signal, owners: Mapping[str, str]
) -> list[AdapterTerm]:
    earlier = {term.module: term for term in finished.earlier.adapters}
    curvatures = {path: term.curvature for path, term in earlier.items()}
    measured = measure_adapted_layers(
        finished.objective, finished.data, layers, signal, curvatures, finished.decay
    )
    by_identity = {id(value): owners[name] for name, value in finished.trainable.items()}
    terms = []
    for path, curvature in measured.items():
        factors = [id(part) for pair in lora_pairs(layers[path]) for part in (pair.up, pair.down)]
        owner = next(by_identity[part] for part in factors if part in by_identity)
        terms.append(AdapterTerm.at_present(path, owner, curvature, layers[path]))
        if (old := earlier.get(path)) and (trace := curvature.outputs.trace().item()):
            terms[-1].undecayed += (
                (old.undecayed - finished.decay) * old.curvature.outputs.trace().item() / trace
            )
    return terms
