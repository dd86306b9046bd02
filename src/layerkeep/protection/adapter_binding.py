"""Keeping adapter terms bound to a model whose adapters are added, merged and replaced."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from layerkeep.adapters.layers import base_of, lora_pairs
from layerkeep.adapters.names import other_spelling
from layerkeep.protection.adapter_terms import AdapterTerm, FactorNames
from layerkeep.protection.memory import Memory
from layerkeep.protection.placement import Placement
from layerkeep.protection.terms import KroneckerTerm
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.wrappers import named_modules


class AdapterBinding:
    def __init__(self, model: nn.Module, warn: Callable[[str], None]) -> None:
        self._model, self._warn = model, warn
        self._marks: dict[str, object] = {}
        self.modules: dict[str, nn.Module] = {}
        """Each term's layer, as it was last found."""

    def look_again(self) -> None:
        """Have the next `bind` read the base weights too. A change through `.data` leaves no other trace."""
        self._marks = {}

    def recall(self, memory: Memory, factors: Mapping[str, Tensor]) -> None:
        """The adapters may have been merged and reset in place, and `factors` are what they were before."""
        self.look_again()
        for term in memory.adapters:
            if term.factors and all(up in factors and down in factors for up, down, _ in term.factors):
                term.last_seen = term.pairs(factors)

    def bind(self, memory: Memory, parameters: Mapping[str, Tensor], placement: Placement) -> None:
        modules = named_modules(self._model, sharded=True)
        names = {id(value): name for name, value in parameters.items()}
        blocks = {
            id(parameters[term.names[0]]): term for term in memory.terms if isinstance(term, KroneckerTerm)
        }
        self.modules = {term.module: _find(term, modules) for term in memory.adapters}
        if blocks:
            self._cover_new_adapters(memory, modules, blocks, names)
        changed = []
        for term in memory.adapters:
            layer = self.modules[term.module]
            pairs, weight = lora_pairs(layer), getattr(base_of(layer), "weight", None)
            mark = (
                id(term),
                id(layer),
                [id(pair.up) for pair in pairs],
                id(weight),
                getattr(weight, "_version", 0),
            )
            if pairs:
                term.follow(pairs[0].up, placement)
            elif isinstance(weight, Tensor) and weight.is_floating_point():
                term.follow(weight, placement)
            if self._marks.get(term.module) != mark:
                _check_shape(term, layer)
                if not _follow_merge(term, layer, blocks.get(id(weight))):
                    changed.append(term.module)
                self._marks[term.module] = mark
            term.last_seen = pairs
            term.factors = [FactorNames(names[id(up)], names[id(down)], scale) for up, down, scale in pairs]
        if changed:
            self._warn(
                f"The base weights of {changed[0]!r} and {len(changed) - 1} more layers have changed, "
                "and not by merging an adapter that this Keeper has seen. The penalty now counts from the "
                "changed weights. To keep the old anchor, save the Keeper after training and before merging. "
                "Quantising the weights, as a merge into a quantised base does, changes them too."
            )

    def _cover_new_adapters(
        self,
        memory: Memory,
        modules: Mapping[str, nn.Module],
        blocks: Mapping[int, KroneckerTerm],
        names: Mapping[int, str],
    ) -> None:
        """An adapter on a consolidated layer is protected by that layer's curvature."""
        layers = dict(zip((term.names[0] for term in memory.terms), memory.term_layers(), strict=True))
        covered = {id(layer) for layer in self.modules.values()}
        for path, layer in modules.items():
            pairs = [] if id(layer) in covered else lora_pairs(layer)
            block = blocks.get(id(getattr(base_of(layer), "weight", None))) if pairs else None
            if block is not None and not any(names[id(pair.up)] in layers for pair in pairs):
                with torch.inference_mode(False):
                    memory.adapters.append(AdapterTerm.from_block(path, layers[block.names[0]], block))
                self.modules[path] = layer


def _find(term: AdapterTerm, modules: Mapping[str, nn.Module]) -> nn.Module:
    for path in (term.module, other_spelling(term.module)):
        if path in modules:
            return modules[path]
    raise LayerkeepError(
        f"The model has no layer {term.module!r}, which the state protects. Use the model that the state "
        "was made for."
    )


def _check_shape(term: AdapterTerm, layer: nn.Module) -> None:
    shapes = {(len(pair.up), pair.down.shape[1]) for pair in lora_pairs(layer)}
    if isinstance(layer, nn.Linear):
        shapes = {(layer.out_features, layer.in_features)}
    if shapes - {term.shape}:
        raise LayerkeepError(
            f"The layer {term.module!r} has shape {shapes.pop()}, but the state protects shape {term.shape}. "
            "Use the model that the state was made for."
        )


def _follow_merge(term: AdapterTerm, layer: nn.Module, block: KroneckerTerm | None) -> bool:
    """Whether every change of the base weight is accounted for."""
    merged, has_changed = term.notice_merge(layer)
    if merged is not None and block is not None:
        # The adapter's term goes on counting what was merged, so the block must not count it too.
        with torch.inference_mode(False):
            change = torch.zeros_like(block.anchor)
            change[0, :, : term.shape[1]] = merged.up @ merged.down
            block.anchor, block.blend = (
                block.anchor + change,
                None if block.blend is None else block.blend + change,
            )
    is_trained = getattr(getattr(base_of(layer), "weight", None), "requires_grad", False)
    return not has_changed or block is not None or is_trained
