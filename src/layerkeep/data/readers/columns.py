"""Telling which column, or array, holds the inputs and which the labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from layerkeep.data.readers.labels import class_name
from layerkeep.system.errors import LayerkeepError, unknown_choice, warn
from layerkeep.system.user_text import quoted_listing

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

    input: str | Sequence[str] | None = None
    """The texts of several columns are joined."""
    label: str | None = None
    kind: Literal["image", "text"] | None = None
    label_separator: str | None = None
    keeps_others: bool = False
    keeps_spaces: bool = False
    """Whether the spaces after a separator belong to the cell, as a language model's tokens do."""
    usual_inputs: Sequence[str] = ()
    """Names from an earlier time, as is `usual_label`. They count in a table that has them."""
    usual_label: str | None = None
    preferred_inputs: Sequence[str] = ()
    """Names that go before the common ones. The first that a table has decides."""

    @property
    def inputs(self) -> Sequence[str]:
        return [self.input] if self.input and isinstance(self.input, str) else self.input or []

    def recognised(self, cells: Sequence[str]) -> int:
        """How many of the two columns a row would name, were it the header."""
        inputs = self.inputs or [*self.usual_inputs, *self.preferred_inputs, *" ".join(_INPUTS).split()]
        labels = [self.label] if self.label else [self.usual_label or "label", *" ".join(_LABELS).split()]
        keys = set(map(column_key, cells))
        return sum(not keys.isdisjoint(map(column_key, names)) for names in (inputs, labels))

    def surely_named(self, cells: Sequence[str]) -> bool:
        """Whether a row has a name that a sample would hardly hold: a label may well be "question"."""
        sure = set(
            map(
                column_key,
                self.inputs or [*self.usual_inputs, *self.preferred_inputs, "text", "image", "path"],
            )
        )
        return self.recognised(cells) == 2 or not sure.isdisjoint(map(column_key, cells))

    def choose(self, names: Sequence[str], source: str) -> tuple[list[int], int | None]:
        """The positions of the inputs and of the labels."""
        free, keys = dict(enumerate(names)), set(map(column_key, names))
        usual = self.usual_inputs if keys & set(map(column_key, self.usual_inputs)) else ()
        if not self.inputs and (absent := [name for name in usual if column_key(name) not in keys]):
            raise LayerkeepError(
                f"The model learned the columns {quoted_listing(list(usual))} together, and {source} lacks "
                f"{absent[0]!r}. Add it, or name the columns to use with --input-column."
            )
        inputs = list(dict.fromkeys(_named(free, name, source) for name in self.inputs or usual))
        free = {place: name for place, name in free.items() if place not in inputs}
        has_usual = self.usual_label and column_key(self.usual_label) in keys
        if label := self.label or (has_usual and self.usual_label):
            labels: int | None = _named(free, label, source)
        else:
            found = _detected(free, _LABELS)
            if len(found) > 1 and not self.kind:
                raise _undecided([names[place] for place in found], source, "label")
            labels = found[0] if found else None
        return inputs or self._detected_input(names, labels, source), None if self.kind else labels

    def _detected_input(self, names: Sequence[str], labels: int | None, source: str) -> list[int]:
        unwanted = {None: set(), "image": _TEXT_NAMES, "text": _IMAGE_NAMES}[self.kind]
        free = {
            at: name for at, name in enumerate(names) if at != labels and column_key(name) not in _ROW_NUMBERS
        }
        fitting = {place: name for place, name in free.items() if column_key(name) not in unwanted}
        found = _detected(fitting, (*self.preferred_inputs, *_INPUTS)) or _detected(free, _INPUTS)
        # Without one known name, the first row may be a sample and no header.
        if not found and labels is not None and len(free) == 1:
            found = list(free)
            message = f"Took the column {names[found[0]]!r} for the inputs, as it is the only one left."
            warn(f"{message} Confirm that with --input-column.")
        if len(found) != 1:
            raise _undecided([names[place] for place in found] or names, source, "input")
        return found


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
