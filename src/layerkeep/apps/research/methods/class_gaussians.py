"""The head of `layerkeep learn` as a method, on a backbone that stays as it is."""

from dataclasses import dataclass

import torch
from torch import Tensor

from layerkeep.apps.classifier.heads.fitting import cross_validate, row_head
from layerkeep.apps.classifier.heads.head import Head
from layerkeep.apps.classifier.heads.moments import Moments
from layerkeep.apps.classifier.heads.statistics import Labels, Statistics
from layerkeep.apps.research.methods.baselines import FineTuning, Groups, unprefixed
from layerkeep.models.features import feature_blocks


@dataclass
class ClassGaussians(FineTuning):
    """Where each task has its own head, it also has its own statistics."""

    earlier_stage: bool

    def __post_init__(self) -> None:
        self.model.requires_grad_(False)
        self._statistics: dict[int, Statistics] = {}
        self._heads: dict[int, Head] = {}

    def prepare(self, task: int, backbone_lr: float) -> Groups:
        return []

    def finish(self, task: int, seed: int) -> None:
        features, labels = self.engine.outputs(self._features, self.samples(task))
        last, size = self.model.features, features.shape[1]
        earlier = self._statistics.get(self._owner(task)) or Statistics(
            (size - last, last) if size > last else (last,)
        )
        self._statistics[self._owner(task)] = earlier.adding(
            features, [(f"{at:09}",) for at in labels.tolist()]
        )
        self._heads.pop(self._owner(task), None)

    def scores(self, task: int, learned: int, inputs: Tensor) -> Tensor:
        owner, outputs = (
            self._owner(task),
            sum(self.stream.head_sizes[at] for at in self.stream.heads(task, learned)),
        )
        scores = torch.full((len(inputs), outputs), -torch.inf)
        if statistics := self._statistics.get(owner):
            features = self._features(inputs)
            with torch.autocast(inputs.device.type, enabled=False):
                if owner not in self._heads:
                    self._heads[owner] = row_head(statistics, cross_validate(statistics).setting)
                scores[:, list(map(int, statistics.classes))] = self._heads[owner].scores(
                    features.float().cpu()
                )
        return scores

    def state_dict(self) -> dict[str, Tensor]:
        state = {}
        for owner, statistics in self._statistics.items():
            state[f"blocks.{owner}"] = torch.tensor(statistics.blocks)
            for (label,), moments in statistics.groups.items():
                state[f"count.{owner}.{label}"] = torch.tensor(moments.count)
                state[f"mean.{owner}.{label}"] = moments.mean
                state[f"axes.{owner}.{label}"] = moments.axes.contiguous()
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._statistics, self._heads = {}, {}
        for owner, blocks in unprefixed("blocks.", state).items():
            counts, means, axes = (
                unprefixed(f"{part}.{owner}.", state) for part in ("count", "mean", "axes")
            )
            groups: dict[Labels, Moments] = {
                (label,): Moments(int(count), means[label].cpu(), axes[label].cpu(), int(count) - 1)
                for label, count in sorted(counts.items())
            }
            self._statistics[int(owner)] = Statistics(tuple(blocks.tolist()), groups)

    def _features(self, inputs: Tensor) -> Tensor:
        return torch.cat(feature_blocks(self.model.backbone, inputs, self.earlier_stage), 1)

    def _owner(self, task: int) -> int:
        return task if self.stream.scenario == "task" else 0
