"""What the three jobs share."""

import gzip
import json
import random
from pathlib import Path
from typing import Any, Protocol

SPLITS = ("validation", "test")
RUNS = Path("runs/benchmarks/kinds")


class Job(Protocol):
    def __init__(self, data: Path) -> None: ...

    def model(self) -> Any: ...

    def trainer(self, model: Any, arguments: dict[str, Any], callbacks: list[Any]) -> Any: ...

    def scores(self, model: Any, split: str) -> tuple[dict[str, float], list[str]]:
        """In percent, the new task's first, and then the answers for a person to read."""


def rows_of(path: Path) -> list[dict[str, Any]]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def share(rows: list[Any], split: str, count: int) -> list[Any]:
    """For data without a validation split: that many of one half."""
    shuffled = random.Random(0).sample(rows, len(rows))
    return shuffled[SPLITS.index(split) :: 2][:count]


def percent(marks: list[bool]) -> float:
    return 100 * sum(marks) / len(marks)
