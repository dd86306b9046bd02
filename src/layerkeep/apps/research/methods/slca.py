"""SLCA (Zhang et al. 2023): a backbone that learns slowly, at a rate for each layer, and aligned heads."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

import layerkeep as lk
from layerkeep.apps.research.methods.alignment import AligningMethod
from layerkeep.apps.research.methods.baselines import Groups
from layerkeep.layers import LayerSpec
from layerkeep.models.classifier import side_by_side

_ALIGNED = "aligned."


@dataclass
class Slca(AligningMethod):
    """The aligned heads only predict. Training goes on from the model's own."""

    layers: LayerSpec = "block"

    def __post_init__(self) -> None:
        self.aligned = copy.deepcopy(self.model.heads).to(self.engine.device)

    def prepare(self, task: int, backbone_lr: float) -> Groups:
        is_measured = isinstance(self.schedule, lk.Measured)
        with self._backbone_alone():
            if task == 0:
                self._measure(task, self.layers)
            groups = lk.parameter_groups(
                self.model,
                backbone_lr,
                schedule=self.schedule,
                layers=self.layers,
                eigenvalues=self.eigenvalues if is_measured else None,
            )
        self.model.train()
        return [*groups, {"params": list(self.model.heads[task].parameters())}]

    def finish(self, task: int, seed: int) -> None:
        with self._backbone_alone():
            self._measure(task, self.layers)
        self.aligned.load_state_dict(self.model.heads.state_dict())
        self._align(self.aligned, task, seed)

    def scores(self, task: int, learned: int, inputs: Tensor) -> Tensor:
        return side_by_side(self.aligned, range(learned), self.model.backbone(inputs))

    def state_dict(self) -> dict[str, Tensor]:
        return super().state_dict() | self.aligned.state_dict(prefix=_ALIGNED)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        super().load_state_dict(state)
        self.aligned.load_state_dict({name: state[_ALIGNED + name] for name in self.aligned.state_dict()})

    @contextlib.contextmanager
    def _backbone_alone(self) -> Iterator[None]:
        """The schedule spans the backbone's layers, and what is frozen belongs to no layer."""
        self.model.heads.requires_grad_(False)
        try:
            yield
        finally:
            self.model.heads.requires_grad_(True)
