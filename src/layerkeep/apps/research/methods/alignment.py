"""What SLCA and TUNA share: each task trains its own head, and classifier alignment follows.

In alignment (Zhang et al. 2023) the heads train together on features drawn from class Gaussians.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

import layerkeep as lk
from layerkeep.apps.research.methods.baselines import FineTuning, prefixed, unprefixed
from layerkeep.data.samples import Batch, JoinedSamples, Samples
from layerkeep.layers import LayerSpec
from layerkeep.models.classifier import CosineHead
from layerkeep.schedules import Schedule
from layerkeep.training.loop import DivergedError, cosine_decay, train

_RIDGE = 1e-4
_DRAWS_A_CLASS = 256
_TEMPERATURE = 0.1
_CALIBRATION_BATCHES = 3
_CALIBRATION_BATCH_SIZE = 64
_EIGENVALUE = "eigenvalue."


@dataclass
class ClassGaussians:
    """For each task, its classes' feature means and the Cholesky factors of their covariances."""

    means: list[Tensor] = field(default_factory=list)
    factors: list[Tensor] = field(default_factory=list)

    def add_task(self, features: Tensor, labels: Tensor) -> None:
        means, factors = [], []
        for label in labels.unique():
            # With fewer samples than features only the ridge keeps it definite, which float32 would lose.
            own = features[labels == label].double()
            centred = own - own.mean(0)
            covariance = centred.T @ centred / max(len(own) - 1, 1)
            covariance.diagonal().add_(_RIDGE)
            means.append(own.mean(0).float())
            factors.append(torch.linalg.cholesky(covariance).float())
        self.means.append(torch.stack(means))
        self.factors.append(torch.stack(factors))

    def draw(self, count: int, generator: torch.Generator) -> Batch:
        """`count` features a class. The means of older tasks are shrunk by up to a tenth."""
        drawn = []
        for number, (means, factors) in enumerate(zip(self.means, self.factors, strict=True), start=1):
            noise = torch.randn(len(means), count, means.shape[1], generator=generator)
            drawn.append((0.9 + 0.1 * number / len(self.means)) * means[:, None] + noise @ factors.mT)
        features = torch.cat(drawn)
        return features.flatten(0, 1), torch.arange(len(features)).repeat_interleave(count)

    def state_dict(self) -> dict[str, Tensor]:
        parts = {"means": self.means, "factors": self.factors}
        return {f"{name}.{task}": each for name, part in parts.items() for task, each in enumerate(part)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        tasks = range(sum(name.startswith("means.") for name in state))
        self.means = [state[f"means.{task}"] for task in tasks]
        self.factors = [state[f"factors.{task}"] for task in tasks]


def normalised_loss(logits_by_task: Sequence[Tensor], labels: Tensor) -> Tensor:
    """Cross-entropy after dividing by the mean over the tasks of each task's logit norm."""
    norms = torch.stack([logits.norm(dim=1) for logits in logits_by_task]).mean(0).clamp(min=1e-7)
    return functional.cross_entropy(
        torch.cat(list(logits_by_task), 1) / (_TEMPERATURE * norms[:, None]), labels
    )


def align(heads: nn.ModuleList, statistics: ClassGaussians, epochs: int, lr: float, seed: int) -> None:
    """Train, in place, the heads of the tasks that `statistics` holds. One task has nothing to align."""
    known = heads[: len(statistics.means)]
    if len(known) < 2 or not epochs:
        return
    device, generator = next(known.parameters()).device, torch.Generator().manual_seed(seed)

    def batches() -> Iterator[Batch]:
        while True:
            features, labels = statistics.draw(_DRAWS_A_CLASS, generator)
            for rows in torch.randperm(len(labels), generator=generator).split(_DRAWS_A_CLASS):
                yield features[rows].to(device), labels[rows].to(device)

    def loss_of(batch: Batch) -> Tensor:
        logits = [head(batch[0]) for head in known]
        if isinstance(known[0], CosineHead):
            return functional.cross_entropy(torch.cat(logits, 1), batch[1])
        return normalised_loss(logits, batch[1])

    steps = epochs * sum(map(len, statistics.means))
    optimizer = torch.optim.SGD(known.parameters(), lr, momentum=0.9, weight_decay=5e-4)
    try:
        train(optimizer, cosine_decay(optimizer, steps), loss_of, batches(), steps)
    except DivergedError as error:
        raise DivergedError("Classifier alignment diverged. Lower method.alignment_lr.") from error


@dataclass
class AligningMethod(FineTuning):
    schedule: Schedule
    alignment_epochs: int
    alignment_lr: float
    statistics: ClassGaussians = field(default_factory=ClassGaussians, init=False)
    eigenvalues: dict[str, float] = field(default_factory=dict, init=False)

    def as_trained(self, task: int) -> tuple[Samples, Sequence[int]]:
        return JoinedSamples([self.samples(task)], [-self.stream.first_label(task)]), [task]

    def loss(self, task: int, batch: Batch) -> Tensor:
        inputs, labels = batch
        return functional.cross_entropy(self.model(inputs, [task]), labels - self.stream.first_label(task))

    def state_dict(self) -> dict[str, Tensor]:
        found = {name: torch.tensor(s, dtype=torch.float64) for name, s in self.eigenvalues.items()}
        return self.statistics.state_dict() | prefixed(_EIGENVALUE, found)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.statistics.load_state_dict(state)
        self.eigenvalues = {name: s.item() for name, s in unprefixed(_EIGENVALUE, state).items()}

    def _align(self, heads: nn.ModuleList, task: int, seed: int) -> None:
        self.statistics.add_task(*self.engine.outputs(self.model.backbone, self.samples(task)))
        align(heads, self.statistics, self.alignment_epochs, self.alignment_lr, seed)
        self.engine.ranks.share_(rows.data for rows in heads.parameters())

    def _measure(self, task: int, layers: LayerSpec) -> None:
        """For a Measured schedule, the s of what is trainable. A layer with s ≤ 0 keeps its last."""
        if not isinstance(self.schedule, lk.Measured) or (self.eigenvalues and not self.schedule.remeasure):
            return
        if not self.has_curvature(task):
            return
        batches = min(_CALIBRATION_BATCHES, len(self.samples(task)))
        profile = partial(lk.profile, self.model, layers=layers)
        found = self.measure(profile, task, samples=_CALIBRATION_BATCH_SIZE, batches=batches)
        self.eigenvalues |= {name: value for name, value in found.eigenvalues.items() if value > 0}
