"""Where a setting lies on the edge of its arm's grids."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from layerkeep.apps.research.sweeps.plan import Setting, is_number


@dataclass(frozen=True)
class Edge:
    """The chosen value of a key is the lowest or the highest that was tried."""

    key: str
    value: float
    side: Literal["lowest", "highest"]


def edges(chosen: Setting, arm: Sequence[Setting]) -> Iterator[Edge]:
    for key, value in chosen.values.items():
        if not is_number(value) or len(values := axis(key, chosen, arm)) < 2:
            continue
        if value == values[-1]:
            yield Edge(key, value, "highest")
        elif value == values[0] and value != 0:  # no key goes below 0
            yield Edge(key, value, "lowest")


def axis(key: str, chosen: Setting, arm: Sequence[Setting]) -> list[float]:
    """The numbers that the chosen value of this key was tried against, and itself, in rising order."""
    # An arm may have several grids, say one of strengths for each α.
    own_grid = grid_of(chosen, arm)
    in_line = [each for each in arm if each.values | {key: chosen.values[key]} == chosen.values]
    return tried(key, own_grid + in_line if len(tried(key, own_grid)) > 1 else arm)


def grid_of(chosen: Setting, arm: Iterable[Setting]) -> list[Setting]:
    return [setting for setting in arm if setting.grid == chosen.grid]


def tried(key: str, settings: Iterable[Setting]) -> list[float]:
    return sorted({setting.values[key] for setting in settings if is_number(setting.values.get(key))})
