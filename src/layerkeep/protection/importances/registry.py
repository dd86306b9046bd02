"""The record that describes an importance, and what its function is given to measure with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from layerkeep.calling.objective import Objective
from layerkeep.calling.sampling import Sample
from layerkeep.curvature.fisher.diagonal import mean_gradient_powers
from layerkeep.curvature.gradients.sample_gradients import Signal
from layerkeep.layers import Layer
from layerkeep.protection.adapter_terms import AdapterTerm
from layerkeep.protection.memory import ConsolidatedTask, Memory
from layerkeep.protection.path_integrals import StepRecorder
from layerkeep.protection.placement import Placement
from layerkeep.protection.terms import DiagonalTerm, Term, snapshot
from layerkeep.protection.training_state import PathState


@dataclass
class FinishedTask:
    """The task that is being consolidated. The model is in eval mode, with gradients on."""

    task: ConsolidatedTask
    objective: Objective
    sample: Sample | None
    """None only for an importance that does not need data."""
    parameters: Mapping[str, Tensor]
    layers: Sequence[Layer]
    earlier: Memory
    paths: PathState
    decay: float
    own_anchors: bool
    placement: Placement
    adapters: list[AdapterTerm] = field(default_factory=list)
    """Terms on the merged weight of adapted layers, which already include the earlier tasks."""
    path_scores: dict[str, Tensor] = field(default_factory=dict)
    """Scores by parameter that the importance wants back, in `earlier`, at the next consolidation."""

    @property
    def data(self) -> Sample:
        assert self.sample is not None, "an importance that reads the data must not set needs_data=False"
        return self.sample

    @property
    def trainable(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.parameters.items() if value.requires_grad}

    def mean_gradient_powers(self, signal: Signal, power: int) -> dict[str, Tensor]:
        """The mean over the samples of |gradient of `signal`|^power, for the parameters that it reaches."""
        return {
            name: self.placement.hold(values, turn[name], aligned=True)
            for turn in self.placement.turns(self.trainable)
            for name, values in mean_gradient_powers(self.objective, self.data, turn, signal, power).items()
        }

    def diagonal_terms(self, values: Mapping[str, Tensor]) -> list[Term]:
        """Terms that hold each named parameter at its present weights, with these importances."""
        terms = []
        for name, own in values.items():
            anchor = snapshot(self.parameters[name])
            terms.append(self.at_rest(DiagonalTerm((name,), anchor, own.to(anchor))))
        return terms

    def at_rest(self, term: Term) -> Term:
        return term.follow(self.parameters[term.names[0]], self.placement)


Measure = Callable[[FinishedTask], list[Term]]


@dataclass(frozen=True)
class Importance:
    name: str
    measure: Measure
    default_strength: float
    is_curvature: bool = False
    """Whether its quadratic estimates the drift, which a forecast and a budget need."""
    is_quadratic: bool = True
    needs_data: bool = True
    takes_loss: bool = False
    takes_exact: bool = False
    record_step: StepRecorder | None = None
    """For an importance that is learned from the optimizer's steps."""
    adds_up: bool = True
    """Whether a task's values are added to the earlier tasks'. If not, they replace them."""
    allows_own_anchors: bool = True
    """Whether `anchor="each"` is defined for it. The tasks' terms then add up in any case."""


IMPORTANCES: dict[str, Importance] = {}


def importance(name: str, **traits: Any) -> Callable[[Measure], Measure]:
    """Register the decorated function as `Keeper(importance=name)`. `traits` are fields of `Importance`."""

    def register(measure: Measure) -> Measure:
        IMPORTANCES[name] = Importance(name, measure, **traits)
        return measure

    return register


def names_with(trait: str) -> str:
    return ", ".join(repr(name) for name, record in IMPORTANCES.items() if getattr(record, trait))
