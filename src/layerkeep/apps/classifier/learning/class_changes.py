"""Renaming, merging and removing classes, which needs none of their data."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from layerkeep.apps.classifier.folder.manifest import NETWORK, ModelFolder, Provenance, Version
from layerkeep.apps.classifier.folder.stored import stored_classes
from layerkeep.apps.classifier.folder.update_summary import UpdateSummary
from layerkeep.apps.classifier.folder.writer import writing
from layerkeep.apps.classifier.learning.knowledge_files import load_knowledge
from layerkeep.apps.classifier.learning.learner import Learner
from layerkeep.apps.classifier.learning.summaries import summary_of
from layerkeep.data.readers.labels import MAX_NAME, class_name
from layerkeep.system.errors import LayerkeepError, unknown_choice
from layerkeep.system.user_text import listing, quoted_listing


@dataclass(frozen=True)
class ClassChanges:
    """All happen at once, so two classes can swap their names."""

    renames: Sequence[tuple[str, str]] = ()
    merges: Sequence[tuple[str, str]] = ()
    removals: Sequence[str] = ()

    def new_names(self, classes: Sequence[str]) -> dict[str, str | None]:
        """For each class that changes. None removes it."""
        renames, merges = (
            [(class_name(old), class_name(new)) for old, new in pairs]
            for pairs in (self.renames, self.merges)
        )
        removals = list(map(class_name, self.removals))
        changed = Counter([*(old for old, _ in (*renames, *merges)), *removals])
        for name, times in changed.items():
            if name not in classes:
                raise unknown_choice("class", name, classes)
            if times > 1:
                raise LayerkeepError(f"The class {name!r} is changed twice. Give it one change.")
        staying = [name for name in classes if name not in changed]
        for old, new in renames:
            if not 0 < len(new) <= MAX_NAME or new.encode(errors="replace").decode() != new:
                raise LayerkeepError(f"{old!r} needs a name of 1 to {MAX_NAME:,} valid characters.")
            if new in staying:
                raise LayerkeepError(f"There is a class {new!r} already. To join {old!r} to it, use --merge.")
            staying.append(new)
        names: dict[str, str | None] = {**dict(renames), **dict.fromkeys(removals)}
        for old, given in merges:
            into = dict(renames).get(given, given)
            if into not in staying and given in changed:
                raise LayerkeepError(
                    f"{given!r} is itself merged or removed. Merge {old!r} into a class that stays."
                )
            if into not in staying:
                raise unknown_choice("class", given, staying)
            names[old] = into
        return names


def change_classes(path: Path, changes: ClassChanges) -> Version:
    ModelFolder(path)  # a writer would make a missing folder
    with writing(path) as writer:
        folder = ModelFolder(path)
        learner = Learner.load(folder)
        summary = change(learner, changes)
        told = [f"{old} → {new or 'removed'}" for old, new in summary.renamed.items()]
        version = writer.add(
            Provenance(action="classes", data=listing(told, 3), settings={}, account=summary), learner.save
        )
        writer.commit(folder.manifest.origin, version.number)
    return version


def class_sizes(folder: ModelFolder, version: Version) -> dict[str, int]:
    """The samples that each class has learned."""
    place = folder.verified(version)
    return load_knowledge(place, stored_classes(place / NETWORK))[0].statistics.sizes


def change(learner: Learner, changes: ClassChanges) -> UpdateSummary:
    start, before = time.perf_counter(), learner.knowledge.statistics
    names = changes.new_names(before.classes)
    learner.knowledge = learner.knowledge.renamed(names)
    checked = learner.refit(learner.knowledge.statistics)
    partial, warnings = before.classes_without_scatter, []
    if traces := [name for name, new in names.items() if new is None and name in partial]:
        warnings.append(
            f"The spread of {quoted_listing(traces)} stays in the covariance that all classes share, since "
            "it was not kept apart. The model no longer gives those answers."
        )
    return summary_of(learner.knowledge, checked, learner.model.classes, (), start, warnings, renamed=names)
