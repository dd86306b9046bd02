"""What a Keeper knows of the tasks behind it."""

from dataclasses import dataclass, field

from torch import Tensor

from layerkeep.layers import Layer
from layerkeep.protection.adapter_terms import AdapterTerm
from layerkeep.protection.fingerprints import Fingerprint
from layerkeep.protection.task_probes import TaskProbes
from layerkeep.protection.terms import Term, count_blocks


@dataclass(frozen=True)
class ConsolidatedTask:
    name: str
    samples: int
    seed: int
    likelihood: str | None
    exact: bool


@dataclass(frozen=True)
class Memory:
    """The consolidated tasks. A consolidation replaces it whole."""

    tasks: list[ConsolidatedTask] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)
    relative_eigenvalues: dict[str, float] | None = None
    """s / median s by layer, once a Measured schedule has measured it."""
    batchnorms: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    """Parameters that were frozen at every consolidation so far, and so have no importance."""
    path_scores: dict[str, Tensor] = field(default_factory=dict)
    """RWalk's scores, averaged over the tasks."""
    drift_factor: float = 1.0
    """The true drift over the quadratic's, along trial directions: a geometric mean over the tasks."""
    concert_factor: float | None = None
    """For a deep network, the drift over that of terms that all agree, averaged in the same way."""
    adapters: list[AdapterTerm] = field(default_factory=list)
    probes: dict[str, TaskProbes] = field(default_factory=dict)
    """By the name of their task."""
    stand_ins: dict[str, TaskProbes] = field(default_factory=dict)
    """Made-up inputs that only measure, for the tasks that had a budget and no probes."""
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    """Of the frozen parameters that the tasks use, by plain name."""

    @property
    def blocks(self) -> int:
        return count_blocks(self.terms) + len(self.adapters)

    @property
    def has_quadratic(self) -> bool:
        """Without one, only the KL term on the probes protects."""
        return bool(self.terms or self.adapters)

    @property
    def has_training_probes(self) -> bool:
        return any(probes.training for probes in self.probes.values())

    def protected_names(self) -> list[str]:
        """Of the terms' parameters, and of the adapters' factors as they were last looked up."""
        factors = [name for term in self.adapters for up, down, _ in term.factors for name in (down, up)]
        return [name for term in self.terms for name in term.names] + factors

    def term_layers(self) -> list[str]:
        """The name of each term's layer."""
        owners = {name: layer.name for layer in self.layers for name in layer.parameters}
        return [owners[term.names[0]] for term in self.terms]
