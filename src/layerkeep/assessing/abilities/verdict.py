"""What the abilities come to, in plain words, and whether they keep to a limit."""

from collections.abc import Mapping

from layerkeep.assessing.abilities.shares import AGAINST_THE_BASE, Ability, Source
from layerkeep.system.user_text import listing

INPUTS: dict[Source, str] = {
    "own": "your inputs",
    "unlabelled": "your inputs without answers",
    "checks": "the checks",
    "tasks": "the tasks",
    "near": "inputs near the new task",
}
# The user's own inputs are what they need to be right, and not a sample of it.
_TAKEN_AS_THEY_ARE: tuple[Source, ...] = ("own", "unlabelled")
_LEAST_RIGHT_CHECKS = 20
_NOTABLE_LOSS = 0.1


def sentences(abilities: Mapping[str, Ability], totals: Mapping[Source, Ability]) -> list[str]:
    """The first is the verdict, and each of the others a total."""
    lines = []
    for source, total in totals.items():
        count = sum(each.count for each in abilities.values() if each.source == source)
        apart = f", apart from {count - total.count:,} of abilities that improved" * (total.count < count)
        lines.append(f"On {INPUTS[source]} ({count:,}){apart}, {_change(total)}")
    return [_headline(abilities, totals), *lines] if totals else []


def over_limit(abilities: Mapping[str, Ability], totals: Mapping[Source, Ability], limit: float) -> list[str]:
    """A sentence on the losses above `limit`. Near inputs may be the new task's own, so they never count."""
    if not any(map(_can_tell, totals.values())):
        return [
            "--max-lost has nothing to go by, since the base gives too few answers that can be called right. "
            "Give inputs with their answers or labels (--old DATA), or use --max-drift."
        ]
    losses = {
        INPUTS[source]: total.lost
        for source, total in totals.items()
        if source in _TAKEN_AS_THEY_ARE or (total.is_clear and source != "near")
    }
    sources = [each.source for each in abilities.values()]
    parts = [
        f"{name} ({each.lost:.0%})"
        for name, each in _worst_first(abilities)
        if each.is_clear and each.lost > limit and each.source != "near" and sources.count(each.source) > 1
    ]
    found = [f"{name} ({lost:.1%})" for name, lost in losses.items() if lost > limit] + parts
    return [f"More than {100 * limit:g}% of the answers is lost on {listing(found)}."] if found else []


def _headline(abilities: Mapping[str, Ability], totals: Mapping[Source, Ability]) -> str:
    lost = listing([name for name, each in _worst_first(abilities) if each.is_lost])
    if any(total.is_lost for total in totals.values()):
        where = f"most clearly in: {lost}" if lost else "spread over its abilities"
        return f"The tuned model has lost answers, {where}."
    if lost:
        return f"The tuned model has lost answers in: {lost}."
    graded = [total for source, total in totals.items() if source not in AGAINST_THE_BASE]
    if not graded:
        return "No input has a known answer, so the tuned model is only compared with the base."
    if not (telling := list(filter(_can_tell, graded))):
        return "The base gets too few answers right for a loss to show. Give inputs of your own."
    if any(total.lost >= _NOTABLE_LOSS for total in telling):
        return "The tuned model may have lost answers, but there are too few to tell that from chance."
    if any(total.lost and total.is_clear for total in telling):
        return "The tuned model has lost a few answers."
    if doubts := [
        name
        for name, each in _worst_first(abilities)
        if each.interval[1] < 0 and each.source not in AGAINST_THE_BASE
    ]:
        return f"No clear loss shows, but look at the answers in: {listing(doubts)}."
    return "No loss of abilities shows."


def _change(total: Ability) -> str:
    if total.source in AGAINST_THE_BASE:
        return f"{total.turned_wrong:,} ({total.lost:.0%}) now get an answer that says something else."
    shares = f"the share that is right went from {total.before:.1%} to {total.after:.1%}"
    if not total.turned_wrong + total.turned_right:
        return f"{shares}."
    turns = f"{total.turned_wrong:,} turned wrong and {total.turned_right:,} turned right"
    if total.lost:
        turns += f", so {total.lost:.0%} of the right answers are lost"
    return f"{shares}: {turns}." + " Chance could explain that." * (total.lost > 0 and not total.is_clear)


def _can_tell(total: Ability) -> bool:
    least = _LEAST_RIGHT_CHECKS if total.source == "checks" else 1
    return total.source != "near" and round(total.before * total.count) >= least


def _worst_first(abilities: Mapping[str, Ability]) -> list[tuple[str, Ability]]:
    return sorted(abilities.items(), key=lambda each: -each[1].lost)
