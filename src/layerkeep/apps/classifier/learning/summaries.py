"""What a version says of itself: the forecast for the old classes, and the warnings."""

import time
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from layerkeep.apps.classifier.folder.update_summary import ClassForecast, UpdateSummary
from layerkeep.apps.classifier.heads.fitting import CrossValidation
from layerkeep.apps.classifier.heads.forecast import outlook
from layerkeep.apps.classifier.learning import safety
from layerkeep.apps.classifier.learning.knowledge import Knowledge

_NOTHING_MEASURED: dict[str, Any] = {
    "samples": 0,
    "validation_samples": 0,
    "validation_accuracy": None,
    "drift": 0.0,
    "moved_layers": {},
    "backbone": "frozen",
}


def summary_of(
    knowledge: Knowledge,
    checked: CrossValidation,
    old: Sequence[str],
    touched: Collection[str],
    start: float,
    warnings: Iterable[str] = (),
    **measured: Any,
) -> UpdateSummary:
    """`old` are the classes from before the change, and `touched` those that it gave samples to."""
    statistics, earlier = knowledge.statistics, set(old)
    classes, ahead = statistics.classes, outlook(statistics, checked, knowledge.mistakes, earlier)
    shares, rivals = ahead.confusion.max(1)
    forecast = {
        name: ClassForecast(
            accuracy=round(float(ahead.accuracy[place]), 4),
            taken_by_new=round(float(ahead.taken_by_new[place]), 4),
            rival=classes[rivals[place]] if shares[place] > 0 else None,
        )
        for place, name in enumerate(classes)
        if name in earlier and ahead.accuracy[place].isfinite()
    }
    counts = statistics.sizes
    new = [name for name in classes if name not in earlier]
    warnings = [
        *warnings,
        *safety.class_warnings(old, {name: counts[name] for name in new}, knowledge.former_names),
        *safety.confusion_warnings(counts, touched, shares, rivals),
    ]
    return UpdateSummary(
        **_NOTHING_MEASURED | measured,
        new_classes=new,
        known_classes=[name for name in old if name in touched],
        kept_samples=len(knowledge.reservoir),
        old_accuracy=sum(each.accuracy for each in forecast.values()) / len(forecast) if forecast else None,
        forecast=forecast,
        forecast_reads_high=not statistics.classes_without_scatter.isdisjoint(forecast),
        warnings=warnings,
        objections=[each for each in warnings if isinstance(each, safety.Objection)],
        seconds=time.perf_counter() - start,
    )
