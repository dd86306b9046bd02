"""The share of answers that is right before and after, and whether chance explains the difference."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, get_args

from scipy import stats

Source: TypeAlias = Literal["own", "unlabelled", "checks", "tasks", "near"]
"""Where two share an ability's name, the first keeps it."""

NEAR = "near the new task"
AGAINST_THE_BASE: tuple[Source, ...] = ("unlabelled", "near")

_LEVEL = 0.05
_LEAST_LOSS = 0.05


class Mark(NamedTuple):
    """Both models' grades on one input."""

    ability: str
    source: Source
    was_right: bool
    is_right: bool


@dataclass(frozen=True, kw_only=True)
class Ability:
    """How both models did on one group of inputs."""

    source: Source
    """"checks" that ship with layerkeep, your "own" inputs with their answers or labels, or "tasks" of
    lm-evaluation-harness. On "unlabelled" and "near" inputs, an answer is right if it agrees with the base's.
    """
    count: int
    before: float
    """The share of the base's answers that is right."""
    after: float
    interval: tuple[float, float]
    """The paired 95% interval of `after` − `before` (Agresti and Min, 2005)."""
    turned_wrong: int
    turned_right: int
    lost: float
    """`turned_wrong` − `turned_right`, as a share of the base's right answers. It is 0 after a gain."""
    is_clear: bool
    """Whether the difference is too large for chance, by a sign test that allows for the other abilities."""

    @property
    def is_lost(self) -> bool:
        """Whether it clearly lost 5% or more of answers that are known to be right."""
        return self.is_clear and self.lost >= _LEAST_LOSS and self.source not in AGAINST_THE_BASE


@dataclass(frozen=True, kw_only=True)
class Example:
    """One input, with both models' whole answers."""

    ability: str | None
    prompt: str
    expected: str | None
    """Your own answer or label, if you gave one."""
    before: str
    after: str
    is_lost: bool
    """Whether a right answer turned wrong, or one without a label now says something else."""
    index: int | None = None
    """Its place in the data, where it is not a prompt that a language model answered."""


def abilities_in(marks: Iterable[Mark]) -> dict[str, Ability]:
    groups: dict[tuple[Source, str], list[Mark]] = defaultdict(list)
    for mark in sorted(marks, key=lambda mark: get_args(Source).index(mark.source)):
        groups[mark.source, mark.ability].append(mark)
    tests = Counter(source for source, _ in groups)
    found: dict[str, Ability] = {}
    for (source, name), own in groups.items():
        found[f"{name} ({source})" if name in found else name] = _ability(own, tests[source])
    return found


def totals_in(marks: Sequence[Mark]) -> dict[Source, Ability]:
    """Checks of an ability that clearly improved are left out, so that they hide no loss elsewhere."""
    improved = _improved(abilities_in(mark for mark in marks if mark.source == "checks"))
    counted = [mark for mark in marks if mark.source != "checks" or mark.ability not in improved]
    by_source = {source: [mark for mark in counted if mark.source == source] for source in get_args(Source)}
    return {source: _ability(own, tests=1) for source, own in by_source.items() if own}


def _improved(abilities: Mapping[str, Ability]) -> set[str]:
    return {name for name, each in abilities.items() if each.is_clear and each.after > each.before}


def _ability(marks: Sequence[Mark], tests: int) -> Ability:
    count, right = len(marks), sum(mark.was_right for mark in marks)
    down = sum(mark.was_right and not mark.is_right for mark in marks)
    up = sum(mark.is_right and not mark.was_right for mark in marks)
    # Half an answer is added to each of the four outcomes.
    middle = (up - down) / (count + 2)
    margin = float(stats.norm.ppf(0.975)) * math.sqrt(up + down + 1 - middle * (up - down)) / (count + 2)
    return Ability(
        source=marks[0].source,
        count=count,
        before=right / count,
        after=(right + up - down) / count,
        interval=(max(-1.0, middle - margin), min(1.0, middle + margin)),
        turned_wrong=down,
        turned_right=up,
        lost=max(0, down - up) / max(1, right),
        is_clear=bool(stats.binom.cdf(min(up, down), up + down, 0.5) < _LEVEL / tests),
    )
