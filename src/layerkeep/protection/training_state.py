"""What an attached Keeper gathers during a task. It is saved too, so a resumed run goes on unchanged.

The names of the fields are the stored keys, so no two parts may share one. A new field is saved without more
ado, and a state that lacks it gives it its default.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Self

from torch import Tensor

from layerkeep.adapters.names import other_spelling
from layerkeep.system.wrappers import without_wrappers

LONGEST_INTERVAL = 8
"""The most steps that a pull may wait."""

Tensors = dict[str, Tensor]
"""By the name of a parameter."""


@dataclass
class PullState:
    steps_since_pull: int = 0
    rates: dict[str, float] = field(default_factory=dict)
    """Each parameter's step sizes since its last pull, summed. While there are any, an update is due."""
    force: Tensors = field(default_factory=dict)
    """The last pull for each unit of step size, which is applied again until the next."""
    solution: Tensors = field(default_factory=dict)
    """The last pull's result, from which the next solve starts."""
    curved: Tensors = field(default_factory=dict)
    """A block's importance times its solution."""
    remainder: Tensors = field(default_factory=dict)
    """What rounding to half precision took off the last pull."""

    def drop(self, names: Iterable[str]) -> None:
        """These weights were replaced. The next step solves afresh, so none goes unprotected."""
        for name in names:
            for by_name in (self.rates, self.force, self.solution, self.curved, self.remainder):
                by_name.pop(name, None)
        self.steps_since_pull = LONGEST_INTERVAL


@dataclass
class PathState:
    """For the importances that are learned along the path of training."""

    start: Tensors = field(default_factory=dict)
    """The weights before the task's first step."""
    path: Tensors = field(default_factory=dict)
    """The sum over the task's steps."""
    fisher: Tensors = field(default_factory=dict)
    """The running mean of the squared gradients."""


@dataclass
class BudgetState:
    drift_factor: float | None = None
    """The drift on the probes over the quadratic's, as last measured."""
    measured_at: int = 0
    measurements: int = 0
    energy: float = 0.0
    """The quadratic after the last update."""


@dataclass
class TrainingState:
    steps: int = 0
    strength: float = 0.0
    """Where a strength that adapts has arrived."""
    probes_used: int = 0
    """By the KL term."""
    squared_norms: Tensors = field(default_factory=dict)
    """The task gradient's: their running sum, and the sum of that sum's weights."""
    pulls: PullState = field(default_factory=PullState)
    paths: PathState = field(default_factory=PathState)
    budget: BudgetState = field(default_factory=BudgetState)

    def numbers(self) -> dict[str, Any]:
        return {key: getattr(part, key) for part, key, kind in _leaves(self) if kind != Tensors}

    def tensors(self) -> dict[str, Tensors]:
        return {key: getattr(part, key) for part, key, kind in _leaves(self) if kind == Tensors}

    @classmethod
    def from_stored(cls, numbers: Mapping[str, Any], tensors: Mapping[str, Tensors]) -> Self:
        state = cls()
        for part, key, kind in _leaves(state):
            if kind == Tensors:
                setattr(part, key, tensors.get(key, {}))
            elif kind == dict[str, float]:
                setattr(part, key, {name: float(value) for name, value in numbers.get(key, {}).items()})
            elif numbers.get(key) is not None:
                setattr(part, key, (int if kind is int else float)(numbers[key]))
        return state

    def follow_names(self, names: Container[str]) -> None:
        """A run may resume with a Keeper of PEFT's wrapper in place of the model inside, or the reverse."""
        for tensors in self.tensors().values():
            for name in [name for name in tensors if name not in names]:
                plain = without_wrappers(name)
                if present := [each for each in (plain, other_spelling(plain)) if each in names]:
                    tensors[present[0]] = tensors.pop(name)


def _leaves(part: Any) -> Iterator[tuple[Any, str, Any]]:
    """Each field that is no part itself: its owner, its name and its type."""
    for each in fields(part):
        if is_dataclass(each.type):
            yield from _leaves(getattr(part, each.name))
        else:
            yield part, each.name, each.type
