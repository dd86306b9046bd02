"""A classifier with all that it needs to learn again when its old data is gone."""

from dataclasses import replace
from pathlib import Path
from typing import Self

from layerkeep.apps.classifier.folder.manifest import BACKBONE, NETWORK, ModelFolder
from layerkeep.apps.classifier.folder.stored import load_classifier, save_classifier
from layerkeep.apps.classifier.heads.fitting import CrossValidation, cross_validate, fitted_head, row_head
from layerkeep.apps.classifier.heads.statistics import Statistics
from layerkeep.apps.classifier.learning.fine_tuning import freeze_lookups
from layerkeep.apps.classifier.learning.knowledge import Knowledge
from layerkeep.apps.classifier.learning.knowledge_files import StoredMoments, load_knowledge, save_knowledge
from layerkeep.apps.classifier.learning.protection import Protection
from layerkeep.apps.classifier.network.named import NamedClassifier


class Learner:
    """After an error it is not fit for use. What was saved is never touched."""

    def __init__(self, model: NamedClassifier) -> None:
        self.model = model.eval()
        freeze_lookups(model)
        self.knowledge = Knowledge(Statistics(tuple(model.blocks)))
        self.protection = Protection()
        self.is_all_protected = True
        """Whether the Keeper has measured every update's data."""
        self.shared_backbone: int | None = None
        """The version that stored the backbone as it is now."""
        self._stored: StoredMoments = {}

    @classmethod
    def load(cls, folder: ModelFolder, number: int | None = None) -> Self:
        version = folder.version(number)
        place = folder.verified(version)
        learner = cls(load_classifier(place / NETWORK))
        learner.knowledge, learner._stored = load_knowledge(place, learner.model.classes)
        learner.protection = Protection.of(version, place)
        # Format 1 measured every update, and so recorded a number of epochs for each.
        last = next(
            each for each in folder.manifest.lineage(version)[::-1] if each.action in ("adopt", "learn")
        )
        learner.is_all_protected = last.account.backbone is None or bool(last.settings["epochs"])
        owners = (name.partition("/")[0] for name in version.shared if f"/{BACKBONE}/" in name)
        learner.shared_backbone = next(map(int, owners), None)
        return learner

    def save(self, place: Path) -> list[str]:
        """Into a version's folder. Returns the shared files and folders that the version uses."""
        self.shared_backbone = self.shared_backbone or int(place.name)
        save_classifier(self.model, place / NETWORK, self.shared_backbone)
        self._stored = save_knowledge(self.knowledge, place, self._stored)
        return [f"{self.shared_backbone}/{BACKBONE}", *self._stored, *self.protection.save(place)]

    def refit(self, statistics: Statistics, checked: CrossValidation | None = None) -> CrossValidation:
        """Take these statistics, and give the model their head."""
        checked = checked or cross_validate(statistics)
        self.knowledge = replace(self.knowledge, statistics=statistics)
        self.model.set_head(statistics.classes, fitted_head(statistics, checked))
        return checked

    def use_linear_head(self, statistics: Statistics) -> None:
        """To train or to measure against. It has one output for each group, and is less sure of them."""
        head = row_head(statistics, cross_validate(statistics).setting, linear=True)
        self.model.set_head(map(str, statistics.groups), head)
