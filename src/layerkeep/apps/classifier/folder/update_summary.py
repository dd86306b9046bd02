"""What a version of a model folder says of the change that made it. The field names are stored."""

from typing import Literal

from pydantic import BaseModel


class ClassForecast(BaseModel):
    """Shares of an old class's unseen samples."""

    accuracy: float
    taken_by_new: float
    """Those that would be right, were it not for the update's new classes."""
    rival: str | None
    """The class that most of its mistakes go to."""


class UpdateSummary(BaseModel):
    samples: int
    new_classes: list[str]
    known_classes: list[str]
    validation_samples: int
    validation_accuracy: float | None
    """On held-out samples of the new data, among all classes. None with too few samples."""
    drift: float | None
    """The forecast for the earlier updates' data, in nats. None for the first."""
    moved_layers: dict[str, float]
    """The norm of each layer's change over that of its weights, largest first."""
    kept_samples: int
    """Those that the version stores for replay."""
    warnings: list[str]
    objections: list[str] = []
    """Those of the warnings that keep an update from becoming current, unless the user insists."""
    seconds: float
    backbone: Literal["frozen", "tried", "trained"] | None = None
    """Only format 2 has "tried", for training that was undone. Format 1 did not record this."""
    old_accuracy: float | None = None
    """The mean of the forecast accuracies."""
    forecast: dict[str, ClassForecast] = {}
    forecast_reads_high: bool = False
    """Whether some of those classes have no scatter of their own, which hides most of their mistakes."""
    corrected: int = 0
    renamed: dict[str, str | None] = {}
    """What became of each class that was renamed, merged or removed."""
