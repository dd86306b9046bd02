"""Telling which column, or array, holds the inputs and which the labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from layerkeep.data.readers.labels import class_name
from layerkeep.system.errors import LayerkeepError, unknown_choice, warn

# Names in groups. The first group that a table has decides, and within a group none is preferred.
_IMAGES = "image_path img_path file_path filepath file_name filename file images photo picture"
_TEXTS = "texts content body message review comment description document question ticket tweet utterance"
_INPUTS = ("image", "img", "text", "sentence", "inputs", "path", f"input {_IMAGES} {_TEXTS}", "x", "arr_0")
_LABELS = (
    *("label", "labels", "fine_label", "target", "targets"),
    *("class class_name label_name category intent topic sentiment tag", "y", "arr_1"),
)
_IMAGE_NAMES = {"image", "img", "path", *_IMAGES.split()}
_TEXT_NAMES = {"text", "sentence", *_TEXTS.split()}
_ROW_NUMBERS = {"", "id", "idx", "index", "unnamed:_0", "__index_level_0__"}


def column_key(name: str) -> str:
    """The same for a name in any case and spacing."""
    return re.sub(r"[ -]", "_", class_name(name).casefold())


def names_images(name: str) -> bool:
    return column_key(name) in _IMAGE_NAMES


@dataclass(frozen=True)
class Columns:
    """The names that the user gave, if any. With a `kind`, only inputs are wanted, and of that kind."""

    input: str | None = None
    label: str | None = None
    kind: Literal["image", "text"] | None = None
    label_separator: str | None = None
    keeps_others: bool = False
    keeps_spaces: bool = False
    """Whether the spaces after a separator belong to the cell, as a language model's tokens do."""

    def recognised(self, cells: Sequence[str]) -> int:
        """How many of the two columns a row would name, were it the header."""
        keys = set(map(column_key, cells))
        return sum(
            bool(keys & ({column_key(given)} if given else set(" ".join(groups).split())))
            for given, groups in ((self.input, _INPUTS), (self.label, _LABELS))
        )

    def surely_named(self, cells: Sequence[str]) -> bool:
        """Whether a row has a name that a sample would hardly hold: a label may well be "question"."""
        sure = {column_key(self.input)} if self.input else {"text", "image", "path"}
        return self.recognised(cells) == 2 or bool(sure & set(map(column_key, cells)))

    def choose(self, names: Sequence[str], source: str) -> tuple[int, int | None]:
        """The positions of the inputs and of the labels."""
        free = dict(enumerate(names))
        inputs = _named(free, self.input, source) if self.input else None
        free.pop(-1 if inputs is None else inputs, None)
        if self.label:
            labels: int | None = _named(free, self.label, source)
        else:
            found = _detected(free, _LABELS)
            if len(found) > 1 and not self.kind:
                raise _undecided([names[place] for place in found], source, "label")
            labels = found[0] if found else None
        if inputs is None:
            unwanted = {None: set(), "image": _TEXT_NAMES, "text": _IMAGE_NAMES}[self.kind]
            free = {
                place: name
                for place, name in free.items()
                if place != labels and column_key(name) not in _ROW_NUMBERS
            }
            fitting = {place: name for place, name in free.items() if column_key(name) not in unwanted}
            found = _detected(fitting, _INPUTS) or _detected(free, _INPUTS)
            # Without one known name, the first row may be a sample and no header.
            if not found and labels is not None and len(free) == 1:
                found = list(free)
                message = f"Took the column {names[found[0]]!r} for the inputs, as it is the only one left."
                warn(f"{message} Confirm that with --input-column.")
            if len(found) != 1:
                raise _undecided([names[place] for place in found] or names, source, "input")
            inputs = found[0]
        return inputs, None if self.kind else labels


def _named(names: dict[int, str], given: str, source: str) -> int:
    found = [place for place, name in names.items() if name == given]
    found = found or [place for place, name in names.items() if column_key(name) == column_key(given)]
    if not found:
        raise LayerkeepError(f"{source}: {unknown_choice('column', given, names.values())}")
    if len(found) > 1:
        raise LayerkeepError(f"{source} has {len(found)} columns named {given!r}. Rename all but one.")
    return found[0]


def _detected(names: dict[int, str], groups: Sequence[str]) -> list[int]:
    for group in groups:
        if found := [place for place, name in names.items() if column_key(name) in group.split()]:
            return found
    return []


def _undecided(names: Sequence[str], source: str, role: str) -> LayerkeepError:
    listed = ", ".join(repr(name[:40]) for name in names[:20])
    return LayerkeepError(
        f"Cannot tell which of the columns {listed} in {source} holds the {role}s. "
        f"Name it with --{role}-column, or give the data a header such as text,label or image,label."
    )
