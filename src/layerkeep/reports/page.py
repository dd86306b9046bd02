"""What a report holds, before it is written in any format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from matplotlib.figure import Figure

from layerkeep.reports.tables import Table


@dataclass(frozen=True)
class Picture:
    """It is drawn only when written, so that one figure is in memory at a time."""

    title: str
    draw: Callable[[], Figure]
    note: str = ""


@dataclass(frozen=True)
class Chapter:
    """The one without a title is about the whole. The others are a sweep's cases."""

    title: str
    parts: list[Table | Picture]


@dataclass(frozen=True)
class Page:
    kind: Literal["run", "sweep", "profile", "model"]
    title: str
    verdict: list[str]
    warnings: list[str]
    chapters: list[Chapter]
    notes: list[str] = field(default_factory=list)
    document: Callable[[], dict[str, Any]] = field(default=dict)
    """The figures for --json, gathered only if that is asked for."""
