"""Refusing labels that may not be meant as classes. A class list that names them settles the doubt."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal

from layerkeep.system.errors import LayerkeepError
from layerkeep.system.user_text import listing

_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_NO_LABEL = re.compile(r"-(1|100|9+)(\.0)?|unlabell?ed|no label|nan|n/a|<na>|[-?]", re.IGNORECASE)
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|totaal|totale):?", re.IGNORECASE)
CONFIRM = "list all class names, one a line, in a file classes.txt beside the data."
_FEWEST_IDS = 20
_SHARE_OF_IDS = 0.9


def spelling_key(name: str) -> str:
    """The same for names that differ only in case, spacing, or the way in which a number is written."""
    plain = unicodedata.normalize("NFKC", name).casefold().replace("−", "-").strip("'\"").rstrip(".")
    if _NUMBER.fullmatch(plain):
        return str(Decimal(plain.replace(",", ".")).as_integer_ratio())
    return re.sub(r"[ _]|(?<=[^\W\d])-(?=\w)", "", plain)


def refuse_doubtful(names: Sequence[str], place: Callable[[int], str], listed: Collection[str]) -> None:
    counts, spellings = Counter(names), dict[str, str]()
    twins = [
        f"{twin!r} and {name!r} (from {place(names.index(min(twin, name, key=counts.__getitem__)))} on)"
        for name in sorted(counts)
        if (twin := spellings.setdefault(spelling_key(name), name)) != name and not {twin, name} <= {*listed}
    ]
    if twins:
        raise LayerkeepError(
            f"The labels {listing(twins, 3)} are nearly the same. If they are one class, spell them alike. "
            f"If not, {CONFIRM}"
        )
    # Two classes are often written as -1 and 1, and a scale may go further below 0.
    is_scale = counts.keys() == {"-1", "1"} or {"-2", "-1"} <= counts.keys()
    for name in filter(_NO_LABEL.fullmatch, counts):
        if name not in listed and not (name == "-1" and is_scale):
            raise LayerkeepError(
                f'The label {name} often means "no label". It is on {counts[name]} of the samples, from '
                f"{place(names.index(name))} on. If they have none, remove them. If it is a class, {CONFIRM}"
            )


def refuse_totals(text: object, label: object, place: str) -> None:
    """For a table's last row."""
    for word, count in ((str(text), str(label)), (str(label), str(text))):
        if _TOTAL.fullmatch(word.strip()) and _NUMBER.fullmatch(count.strip()):
            raise LayerkeepError(
                f"{place} looks like a row of totals. Remove it, or move it up if it is none."
            )


def refuse_ids(column: str, cells: Sequence[object]) -> None:
    classes = len(set(map(str, cells)))
    if classes >= max(_FEWEST_IDS, _SHARE_OF_IDS * len(cells)):
        raise LayerkeepError(
            f"The column {column!r} gives {classes:,} classes to {len(cells):,} samples, so it may hold ids. "
            "Name the labels with --label-column, even if they are in that column."
        )
