"""The signs that an update should not be shipped unchecked."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from layerkeep.apps.classifier.heads.fitting import Setting, row_head
from layerkeep.apps.classifier.heads.forecast import newly_mistaken
from layerkeep.apps.classifier.heads.statistics import Labels, Statistics
from layerkeep.apps.classifier.learning.knowledge import Knowledge
from layerkeep.apps.classifier.learning.reading import Reading
from layerkeep.apps.classifier.learning.validation import NewData
from layerkeep.data.readers.label_doubts import spelling_key
from layerkeep.system.user_text import listing, quoted_listing

_SAFE_DRIFT = 0.1
_FEWEST_SAMPLES = 5
_LOWEST_SHARE_ABOVE_CHANCE = 0.25
_HARMLESS_LOSS = 0.05
_CONFUSED_SHARE = 0.2
_CHANCE_REPEATS = 0.25  # short texts do come again
_RUINOUS_SHARE = 0.3  # of one class, lost to one other
_HARMFUL_SHARE = 0.15  # of all earlier samples
_CONTRADICTING_SHARE = 0.75
_SWAPPED_SHARE = 0.8
_FEWEST_LOST = 4
_BUDGET_SLACK = 1.1
_SEPARATORS = ";|,+"


class Objection(str):
    """A warning that keeps an update from becoming current, unless the user insists."""


def repetition_warnings(before: Knowledge, reading: Reading, labels: Sequence[Labels]) -> Iterator[str]:
    """Of data that is an earlier update's, or that holds it as a growing or a mended table does."""
    learned = before.learned()
    inputs, samples = {each for each, _ in learned}, zip(reading.fingerprints.tolist(), labels, strict=True)
    repeated = [sample for sample in samples if sample[0] in inputs]
    # Calibration data, and that of a class that was removed, counts only once when it comes again.
    counted = {group for group, moments in before.statistics.groups.items() if moments.count}
    if reading.checksum in before.checksums and set(labels) <= counted:
        yield Objection(
            "This data has been learned before, and would count twice. To learn it in another way, roll back "
            "to before it first."
        )
    elif len(repeated) > _CHANCE_REPEATS * len(labels):
        relabelled = sum(sample not in learned for sample in repeated)
        remedy = (
            f"{relabelled} of them had another label. To move those, learn them with --correct."
            if relabelled
            else "Unless they really came again, give only the new ones."
        )
        yield Objection(f"{len(repeated)} of the {len(labels)} samples were learned before. {remedy}")


def harm_warnings(before: Statistics, after: Statistics, setting: Setting) -> Iterator[str]:
    """Of new labels that contradict the earlier ones, so that the earlier samples would now be mistaken."""
    if not (old := len(before.groups)):
        return
    lost, tried = newly_mistaken(before, after, setting)
    shares, names = lost / tried.clamp(min=1)[:, None], ["; ".join(group) for group in after.groups]
    # A new class may rightly be a close relative of an old one, so it takes more to be sure of those.
    fewest = torch.where(torch.arange(len(names)) < old, _FEWEST_LOST, 2 * _FEWEST_LOST)
    pairs = ((shares > _RUINOUS_SHARE) & (lost >= fewest)).nonzero().tolist()
    remedy = "Check the labels. If two names mean the same, join them with `layerkeep classes --merge`."
    if pairs:
        taken = [f"{shares[at, to]:.0%} of the earlier {names[at]!r} for {names[to]!r}" for at, to in pairs]
        yield Objection(f"With this update the model would take about {listing(taken, 4)}. {remedy}")
    elif (share := shares[:, :old].sum(1).mean()) > _HARMFUL_SHARE and lost[
        :, :old
    ].sum() >= 2 * _FEWEST_LOST:
        yield Objection(
            f"With this update the model would mix up about {share:.0%} more of the earlier samples. {remedy}"
        )


def contradiction_warnings(
    data: NewData, features: Tensor, answers: Tensor, setting: Setting
) -> Iterator[str]:
    """Of labels that the earlier ones contradict, even where the earlier samples would not suffer.

    A known class in a new style is mistaken too, but only before the update, and not in exchange for another.
    """
    if not (names := ["; ".join(group) for group in data.earlier.groups]):
        return

    def rivals(answers: Tensor, share: float, fewest: int) -> Iterator[tuple[int, int]]:
        for group in range(len(names)):
            own = answers[(data.groups == group) & (answers >= 0)]
            rival = int(own.mode().values) if len(own) >= fewest else group
            if group != rival < len(names) and (own == rival).double().mean() > share:
                yield group, rival

    head = row_head(data.earlier, setting, linear=True)
    before = dict(rivals(head.scores(features).argmax(1), _SWAPPED_SHARE, _FEWEST_SAMPLES))
    taken = {group: rival for group, rival in before.items() if before.get(rival) == group}
    taken |= rivals(answers, _CONTRADICTING_SHARE, 2 * _FEWEST_LOST)
    if pairs := [f"{names[group]!r} look like {names[rival]!r}" for group, rival in taken.items()]:
        yield Objection(f"By the earlier labels, the new samples of {listing(pairs, 4)}. Check the labels.")


def drift_warnings(drift: float | None, budget: float | None) -> Iterator[str]:
    if drift is not None and drift > _BUDGET_SLACK * (limit := budget or _SAFE_DRIFT):
        yield Objection(
            f"The old predictions are forecast to have drifted by {drift:.2g} nats, more than {limit:g}. "
            "Evaluate on old data if you have any, or learn again with a lower --budget."
        )


def accuracy_warnings(accuracy: float | None, frozen: float | None, held: int, classes: int) -> Iterator[str]:
    """`frozen` is the accuracy with the backbone as it was, and `classes` counts those of the new data."""
    if accuracy is None or frozen is None:
        yield "No class has samples to spare for validation, so the update is unchecked. Add samples."
        return
    chance = 1 / max(classes, 2)
    if accuracy < chance + _LOWEST_SHARE_ABOVE_CHANCE * (1 - chance):
        yield (
            f"Only {accuracy:.0%} of the held-out samples are classified correctly. Check the labels, or "
            "add samples."
        )
    if frozen - accuracy > max(_HARMLESS_LOSS, 2 / held):
        yield Objection(
            f"Training the backbone lowered the validation accuracy from {frozen:.0%} to {accuracy:.0%}. "
            "Learn again without --epochs."
        )


def class_warnings(old: Sequence[str], new: Mapping[str, float], former: Mapping[str, str]) -> Iterator[str]:
    """`new` gives the samples of each new class, and `former` today's name for a class's earlier one."""
    if scarce := [name for name, count in new.items() if count < _FEWEST_SAMPLES]:
        yield f"Fewer than {_FEWEST_SAMPLES} samples teach {quoted_listing(scarce)}. Add samples."
    spellings = {spelling_key(name): name for name in old}
    for name in new:
        if name in former:
            yield Objection(
                f"{name!r} became {former[name]!r} earlier, and now comes as a new class. If they are one, "
                "give it the present name."
            )
        elif (twin := spellings.setdefault(spelling_key(name), name)) != name:
            doubt = f"{name!r} and {twin!r} are learned as two classes. If they are one, spell them alike."
            yield Objection(doubt) if twin in old else doubt  # within one source, the reader has asked
    classes = {*old, *new}
    for separator in _SEPARATORS:
        if joined := [
            n for n in new if separator in n and {p.strip() for p in n.split(separator)} <= classes
        ]:
            yield Objection(
                f"{quoted_listing(joined)} is read as one class. If that is several labels, learn with "
                f"--label-separator '{separator}'."
            )


def confusion_warnings(
    sizes: Mapping[str, int], touched: Collection[str], shares: Tensor, rivals: Tensor
) -> Iterator[str]:
    """Each class is expected to lose its `shares` to its `rivals`. Only pairs with a `touched` one count."""
    classes = list(sizes)
    pairs: dict[frozenset[str], str] = {}
    for place in shares.nan_to_num().argsort(descending=True, stable=True).tolist():
        own, rival = classes[place], classes[int(rivals[place])]
        # One mistake among a handful of samples says little.
        if shares[place] > max(_CONFUSED_SHARE, 1.5 / (sizes[own] or math.inf)) and (
            own in touched or rival in touched
        ):
            pairs.setdefault(frozenset((own, rival)), f"{own!r} for {rival!r} ({shares[place]:.0%})")
    if pairs:
        yield (
            f"The model is likely to mistake {listing(list(pairs.values()), 5)}. If two names mean the same, "
            "join them with `layerkeep classes --merge`. Otherwise add samples of both."
        )
