"""The trade between what is kept of the new task and the drift on the old inputs, and the choice on it."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from layerkeep.system.text_table import number, table

_MOST_OF_THE_GAIN = 0.93
"""What the knee must keep. It is above 90% by about the error of a few held-out samples."""
_LEAST_GAIN = 0.5
_SMALL_DRIFT = 0.25
"""In nats. Above it, many of the old answers are still lost."""


@dataclass(frozen=True)
class Point:
    """One model, measured on samples that took no part in making it."""

    stage: str
    """One of "tuned", "solve", "distilled", or "scaled" for an update shrunk to meet a budget."""
    strength: float
    loss: float
    """On the new inputs: a language model's loss, or else the KL divergence from the tuned model."""
    gain: float
    """The share that it keeps of the tuned model's gain over the base in `loss`."""
    drift: float


@dataclass(frozen=True, repr=False)
class Front:
    """All the models that a repair tried, the tuned one first. Printing it gives a table."""

    points: list[Point]
    chosen: Point
    likelihood: str

    def to_dict(self) -> dict[str, Any]:
        return {
            **asdict(self.chosen),
            "likelihood": self.likelihood,
            "drift_before": self.points[0].drift,
            "front": [asdict(point) | {"chosen": point is self.chosen} for point in self.points],
        }

    def __repr__(self) -> str:
        rows = [
            [
                point.stage,
                f"{point.strength:g}",
                f"{point.loss:.3f}",
                f"{point.gain:.1%}",
                f"{point.drift:.3f}",
                "chosen" * (point is self.chosen),
            ]
            for point in self.points
        ]
        summary = (
            f"The repair keeps {self.chosen.gain:.1%} of the gain, with a drift of "
            f"{number(self.chosen.drift)} nats in place of {number(self.points[0].drift)}. "
            f"The likelihood is {self.likelihood}"
        )
        return f"{table(['model', 'strength', 'new loss', 'gain kept', 'drift', ''], rows)}\n\n{summary}."


def default_choice(points: Sequence[Point]) -> Point:
    """The knee, if that brings the old inputs back. Otherwise a nat counts the same on either task."""
    knee = _knee(points)
    if knee.drift <= _SMALL_DRIFT and knee is not points[0]:
        return knee
    fair = [point for point in points if point.gain >= _LEAST_GAIN and point.drift <= knee.drift]
    return min(fair, key=lambda point: point.loss + point.drift)


def _knee(points: Sequence[Point]) -> Point:
    """Of those that keep most of the gain, the furthest above the line from the base to the tuned model.

    Drift grows with the square of a distance, so the line is drawn against its root.
    """
    good, whole = [point for point in points if point.gain >= _MOST_OF_THE_GAIN], max(points[0].drift, 1e-12)
    return max(good, key=lambda point: min(point.gain, 1) - math.sqrt(point.drift / whole))


def best_within(points: Sequence[Point], budget: float) -> Point | None:
    within = [point for point in points if point.drift <= budget]
    return max(within, key=lambda point: point.gain, default=None)
