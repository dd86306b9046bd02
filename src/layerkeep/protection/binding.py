"""Finding the protected parameters in a model that may have grown, moved or been wrapped."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch.distributed as dist
from torch import Tensor, nn

from layerkeep.adapters.layers import copied_parameters
from layerkeep.adapters.names import before_adapting, is_copy, plain_name
from layerkeep.protection.adapter_binding import AdapterBinding
from layerkeep.protection.memory import Memory
from layerkeep.protection.placement import Placement
from layerkeep.protection.terms import KroneckerTerm, Term
from layerkeep.system.batched import read_back
from layerkeep.system.distributed import Ranks
from layerkeep.system.errors import LayerkeepError, LayerkeepWarning
from layerkeep.system.sharding.shards import layout_of
from layerkeep.system.user_text import quoted_listing
from layerkeep.system.wrappers import named_modules, named_parameters

_RAW_WEIGHT = ("_orig", ".original")


class Binding:
    """Looks parameters up afresh at every use, so that a replaced one is never left unprotected."""

    def __init__(self, model: nn.Module, placement: Placement) -> None:
        self.model, self.placement = model, placement
        self.adapters = AdapterBinding(model, self.warn_once)
        self._last_seen: dict[str, nn.Parameter] = {}
        self._last_named: dict[str, nn.Parameter] = {}
        """As `_last_seen`, before copies have traded names."""
        self._wrapped: tuple[str, ...] = ()
        self._uncovered_copies: set[int] = set()
        self.computed: list[str] = []
        """The protected weights that have been pruned or reparametrised."""
        self._warned: set[str] = set()
        self.held_whole: Memory | None = None
        """A memory that was taken on before the model was sharded."""
        self._checked: tuple[Memory | None, list[str], list[str]] = None, [], []

    def parameters(self, memory: Memory) -> dict[str, nn.Parameter]:
        """The model's parameters by name, checked against `memory`, whose terms follow them."""
        own_names = parameters = named_parameters(self.model, sharded=True)
        if self.is_sharded(parameters):
            if self.held_whole is memory:
                _require_one_state(memory)
                self.held_whole = None
            memory.probes.update({name: probes.dealt() for name, probes in memory.probes.items()})
        protected = dict.fromkeys(name for term in memory.terms for name in term.names)
        missing = [name for name in protected if name not in parameters]
        self.computed = []
        if missing:
            parameters = self._under_old_names(parameters, missing, protected)
        self._last_named = dict(parameters)
        if memory.terms and any(map(is_copy, own_names)):
            self._follow_copies(parameters, protected)
        for term in memory.terms:
            parameter = parameters[term.names[0]]
            if isinstance(term, KroneckerTerm) or parameter.shape != term.anchor.shape:
                _check_shapes(term, parameters)
            term.follow(parameter, self.placement)
        if memory.adapters or missing:
            self.adapters.bind(memory, parameters, self.placement)
        self._last_seen = parameters
        self._wrapped = tuple({name.rpartition(".")[0] + "." for name in missing})
        return parameters

    def is_sharded(self, parameters: Mapping[str, Tensor] | None = None) -> bool:
        """A model may be sharded after its consolidation, as Trainer does. The placement follows it."""
        if self.placement.mesh is None and dist.is_available() and dist.is_initialized():
            values = (parameters or named_parameters(self.model, sharded=True)).values()
            if layout := next(filter(None, map(layout_of, values)), None):
                self.placement = replace(self.placement, mesh=layout.mesh)
        return self.placement.mesh is not None

    def grown_shapes(self, memory: Memory) -> dict[str, tuple[int, ...]]:
        """The shapes of the parameters that have outgrown their terms. Never fails, so that saving cannot."""
        with suppress(LayerkeepError):
            self.parameters(memory)
        return {
            name: tuple(self._last_seen[name].shape)
            for term in memory.terms
            for name, shape in zip(term.names, term.shapes, strict=True)
            if name in self._last_seen and self._last_seen[name].shape != shape
        }

    def check_loaded(self, memory: Memory, grown: Mapping[str, Sequence[int]]) -> None:
        """Since the save, a head may have gained outputs. A layer with more inputs is another model's."""
        parameters = self.parameters(memory)
        for term in memory.terms:
            for name, shape in zip(term.names, term.shapes, strict=True):
                saved, new = tuple(grown.get(name, shape)), tuple(parameters[name].shape)
                is_transposed = isinstance(term, KroneckerTerm) and term.block.matrix.transposed
                inputs = slice(-1) if is_transposed else slice(1, None)
                if any(now > then for now, then in zip(new[inputs], saved[inputs], strict=False)):
                    raise LayerkeepError(
                        f"The parameter {name!r} has shape {new}, but the state was saved for shape {saved}. "
                        "Use the model that the state was made for. To widen it, load the state first."
                    )

    def exposed(self, memory: Memory, parameters: Mapping[str, Tensor]) -> list[str]:
        """The trainable parameters that the old tasks use and no term covers.

        They were frozen at every consolidation, or have been added to a consolidated layer since.
        """
        covered = {name for term in memory.adapters for up, down, _ in term.factors for name in (up, down)}
        trainable = [
            name for name, value in parameters.items() if value.requires_grad and name not in covered
        ]
        if self._checked[0] is memory and self._checked[1] == trainable:
            return self._checked[2]
        protected = set(memory.protected_names())
        frozen = set(map(plain_name, memory.frozen)) - set(map(plain_name, protected))
        known = {plain_name(name) for layer in memory.layers for name in layer.parameters} | frozen

        def is_exposed(name: str) -> bool:
            if plain_name(name) in frozen or id(parameters[name]) in self._uncovered_copies:
                return True
            is_added = name.startswith(self._wrapped) or _is_inside(name, known)
            return is_added and plain_name(name) not in known

        names = [name for name in trainable if name not in protected and is_exposed(name)]
        self._checked = memory, trainable, names
        return names

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            warnings.warn(message, LayerkeepWarning, stacklevel=4)
            self._warned.add(message)

    def _under_old_names(
        self, parameters: dict[str, nn.Parameter], missing: list[str], protected: Collection[str]
    ) -> dict[str, nn.Parameter]:
        """An adapter library renames the layers that it wraps, but keeps their parameters."""
        old_names = {id(parameter): name for name, parameter in self._last_named.items()}
        renamed = {old_names[id(value)]: value for value in parameters.values() if id(value) in old_names}
        for name, parameter in parameters.items():
            if id(parameter) not in old_names:
                # A new copy of a module may bear the name of an old one.
                choices = before_adapting(name), name, f"{name}'"
                renamed[next(each for each in choices if each not in renamed)] = parameter
        if wanted := {plain_name(name): name for name in missing if name not in renamed}:
            renamed = {
                name if name in protected else wanted.pop(plain_name(name), name): parameter
                for name, parameter in renamed.items()
            }
        if missing := [name for name in missing if name not in renamed]:
            raise LayerkeepError(
                f"The model has no parameter {quoted_listing(missing)}, which the state protects. "
                "Use the model that the state was made for, with the same heads and adapters. After merging "
                "that adapter, or adding or removing a weight_norm, consolidate with a new Keeper."
            )
        self._warn_of_computed_weights(parameters, renamed, protected)
        return renamed

    def _warn_of_computed_weights(
        self, now: Mapping[str, Tensor], before: Mapping[str, Tensor], protected: Collection[str]
    ) -> None:
        """Pruning and parametrisations keep the parameter, but the layer no longer uses it as it is."""
        raw = {id(value) for name, value in now.items() if name.endswith(_RAW_WEIGHT)}
        self.computed = [
            name for name in protected if id(before[name]) in raw and not name.endswith(_RAW_WEIGHT)
        ]
        if self.computed:
            self.warn_once(
                f"{quoted_listing(self.computed)}: pruned or reparametrised since the last consolidation. "
                "The penalty cannot see what that changes. Consolidate the model as it is with a new Keeper."
            )

    def _follow_copies(self, parameters: dict[str, nn.Parameter], protected: Collection[str]) -> None:
        """PEFT trains a copy of a head. The copy that acts trades names with the one that has a term."""
        names = {id(value): name for name, value in parameters.items()}
        taken: set[str] = set()
        self._uncovered_copies = set()
        for acting, versions in copied_parameters(named_modules(self.model, sharded=True).values()):
            own = names[id(acting)]
            if own in protected:
                continue
            others = [value for value in versions if names[id(value)] in protected]
            if free := [
                names[id(value)]
                for value in others
                if names[id(value)] not in taken and not value.requires_grad
            ]:
                parameters[own], parameters[free[0]] = parameters[free[0]], parameters[own]
                taken.add(free[0])
            elif others:  # tied weights, which PEFT has copied apart
                self._uncovered_copies.add(id(acting))


def _require_one_state(memory: Memory) -> None:
    """Before each rank keeps only its slices. Those of different states would not fit together."""
    values = [term.values for term in memory.terms] + [
        term.curvature.outputs.values for term in memory.adapters
    ]
    if len({tuple(sums) for sums in Ranks.current().gather(read_back([each.sum() for each in values]))}) > 1:
        raise LayerkeepError(
            "The model is sharded, but the ranks' Keepers have different states. Consolidate on all ranks "
            "together, or load the same file on each."
        )


def _is_inside(name: str, known: set[str]) -> bool:
    """Whether a parameter lies within a layer whose own weight is known, as any kind of adapter does."""
    path = plain_name(name).split(".")
    return any(".".join([*path[:end], "weight"]) in known for end in range(1, len(path)))


def _check_shapes(term: Term, parameters: Mapping[str, Tensor]) -> None:
    for name, old in zip(term.names, term.shapes, strict=True):
        new = tuple(parameters[name].shape)
        if new == old:
            continue
        has_grown = len(new) == len(old) and all(now >= then for now, then in zip(new, old, strict=True))
        if not has_grown or (isinstance(term, KroneckerTerm) and term.block.matrix.groups > 1):
            raise LayerkeepError(
                f"The parameter {name!r} has shape {new}, but the state protects shape {old}. Use the model "
                "that the state was made for. A layer may grow, unless it is grouped, but not shrink."
            )
