"""The Keeper of a model folder. It is large and slow to measure, so only an update that trains touches it."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

import layerkeep as lk
from layerkeep.apps.classifier.folder.manifest import Version, shared_beside
from layerkeep.apps.classifier.learning.reading import ProgressCallback
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.data.samples import ExampleSamples
from layerkeep.system.devices import repeatable
from layerkeep.training.loop import Engine

_KEEPER = "keeper.safetensors"
_CURVATURE_SAMPLES = 48


@dataclass
class Protection:
    file: Path | None = None
    """Where the state lies, unless it has changed since."""
    shared: str | None = None
    _keeper: lk.Keeper | None = None

    @classmethod
    def of(cls, version: Version, place: Path) -> Self:
        if _KEEPER in version.sha256:  # as in format 1
            return cls(place / _KEEPER)
        shared = next((name for name in version.shared if name.endswith(f"/{_KEEPER}")), None)
        return cls(shared_beside(place) / shared, shared) if shared else cls()

    def keeper(self, model: NamedClassifier) -> lk.Keeper:
        if self._keeper is None:
            self._keeper = lk.Keeper.load(self.file, model) if self.file else lk.Keeper(model)
        return self._keeper

    def consolidate(
        self,
        model: NamedClassifier,
        engine: Engine,
        samples: ExampleSamples,
        seed: int,
        name: str,
        progress: ProgressCallback,
    ) -> None:
        """Protect the model's present answers on inputs like these."""
        order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed))
        drawn, keeper = samples.part(order[:_CURVATURE_SAMPLES]), self.keeper(model)
        progress(name, 0, 1, "")
        with repeatable(seed, engine.device):
            keeper.consolidate(engine.batches(drawn), likelihood="categorical", seed=seed)
        self.file = self.shared = None
        progress(name, 1, 1, f"curvature of {len(drawn)} samples")

    def save(self, place: Path) -> list[str]:
        """Returns the shared file, if there is anything to protect."""
        if self.shared is None and (self.file or self._keeper):
            self.shared = f"{place.name}/{_KEEPER}"
            target = shared_beside(place) / self.shared
            if self.file:
                shutil.copyfile(self.file, target)
            elif self._keeper:
                self._keeper.save(target)
        return [self.shared] if self.shared else []
