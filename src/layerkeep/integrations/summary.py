"""The account of a protected training: what was protected, the drift, and the answers that changed most."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from layerkeep import Keeper
from layerkeep.assessing.probe_answers import ChangedAnswer
from layerkeep.kinds import kind_of
from layerkeep.kinds.body import Body
from layerkeep.protection.survey import means_of
from layerkeep.system.drift_scale import drift_in_words
from layerkeep.system.user_text import printable
from layerkeep.writing.rows import MOST_ROWS

_LONGEST_SHOWN = 400


@dataclass(frozen=True)
class Account:
    """Its sentences have no word of the user's data, so they can be shared."""

    keeper: Keeper
    has_stand_ins: bool
    """Whether those were made in place of old data."""
    kept_rows: int
    counts_style: bool
    has_frame: bool

    def sentences(self, drift: float | None) -> list[str]:
        means, budget = means_of(self.keeper), self.keeper.budget
        inputs = "inputs that stand in for its old data" if self.has_stand_ins else "old inputs"
        ways = [f"holding its outputs on {means.trained_probes} {inputs}"] * bool(means.trained_probes)
        ways += ["pulling its important weights back"] * means.has_importance
        if not ways:
            return ["Nothing had been consolidated, so this training had nothing to protect."]
        within = "" if budget is None else f", with a budget of {budget:g} nats"
        kind = kind_of(means.model, means.likelihood)
        found = [f"The {kind.name} was protected by {' and by '.join(ways)}{within}."]
        found += ["Its head was left free, and does not count in the drift."] * isinstance(kind, Body)
        if self.kept_rows and means.probes_used < means.trained_probes:
            found.append(
                f"Those include rows given to keep. The run has met {means.probes_used:,} of the inputs."
            )
        elif self.kept_rows >= MOST_ROWS:
            found.append(f"That covers {self.kept_rows:,} of the rows given to keep. No more are read.")
        elif self.kept_rows:
            found.append(f"That covers the {self.kept_rows:,} row{'s' * (self.kept_rows > 1)} given to keep.")
        if drift is None:
            return [*found, "The drift was not measured."]
        found.append(drift_in_words(drift, means.likelihood))
        found.append("It was measured on held-out inputs." if means.is_measured else "It is an estimate.")
        if self.counts_style:
            found.append(
                "It also counts a wanted change of style that is no frame, so it may overstate the harm."
            )
        return found


def print_summary(sentences: Sequence[str]) -> None:
    _print(["", "layerkeep: Summary", *(f"  {sentence}" for sentence in sentences)])


def print_answers(answers: Sequence[ChangedAnswer], has_frame: bool) -> None:
    if not answers:
        return _print(
            ["  Among the held-out inputs that drifted most, no answer has changed enough to show."]
        )
    how = " (each pair parts where the likeliest token has changed)" * answers[0].is_forked
    lines = ["  Below, the old answers have been put into the wanted frame."] * has_frame
    lines.append(f"  The held-out answers that changed most{how}:")
    for answer in answers:
        for label, text in zip(("Input", "Before", "After"), answer[:3], strict=True):
            lines.append(f"    {label + ':':8}{'…' * (len(text) > _LONGEST_SHOWN)}{text[-_LONGEST_SHOWN:]}")
        lines.append("")
    return _print([*lines, "  To see which abilities have changed, run: layerkeep audit BASE TUNED"])


@contextmanager
def harmless(failure: str) -> Iterator[None]:
    """The weights may not be saved yet. Even a warning could be set to raise."""
    try:
        yield
    except Exception as error:
        with suppress(Exception):
            _print([f"layerkeep: {failure} ({error!r}). The model is not affected."])


def _print(lines: Sequence[str]) -> None:
    print("\n".join(map(printable, lines)), file=sys.stderr, flush=True)
