"""What only a prediction takes: one image, loose images, lines of text, or a text itself."""

import difflib
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from layerkeep.data.datasets.catalog import DATASET_NAMES
from layerkeep.data.examples import Examples
from layerkeep.data.readers import sources
from layerkeep.data.readers.columns import Columns, column_key
from layerkeep.data.readers.folders import tables_in
from layerkeep.data.readers.hub_sets import is_hub_name
from layerkeep.data.readers.image_files import IMAGE_ENDINGS
from layerkeep.data.readers.listing import images_under, warn_of_unread
from layerkeep.data.readers.table_files import LOOSE_ENDINGS, TABLE_ENDINGS, table_ending
from layerkeep.data.readers.text_files import lines_of, plain_text
from layerkeep.system.errors import LayerkeepError, warn

GIVEN_TEXT = "the given text"
_CONTENT = {
    "image": "images",
    "text": "texts",
    "audio": "sounds",
    "array": "arrays that are not images of bytes (uint8)",
}


def read_inputs(
    source: str,
    kind: Literal["image", "text"],
    input_column: str | Sequence[str] | None = None,
    keep_others: bool = False,
    usual_inputs: Sequence[str] = (),
    preferred_inputs: Sequence[str] = (),
) -> Examples:
    """Inputs for a model of that `kind`. Any labels beside them are a column like the others."""
    if kind == "image" and source in DATASET_NAMES:
        return sources.read_built_in(source, None)
    columns = Columns(
        input_column,
        kind=kind,
        keeps_others=keep_others,
        usual_inputs=usual_inputs,
        preferred_inputs=preferred_inputs,
    )
    found = _bare_inputs(source, columns) or sources.read_training_split(source, columns)
    examples = sources.not_empty(
        Examples(found.kind, found.inputs, places=found.places, other_cells=found.other_cells), source
    )
    if examples.kind != kind:
        raise LayerkeepError(
            f"The model takes {_CONTENT[kind]}, and {source} holds {_CONTENT[examples.kind]}. "
            "Give other data, or name another column with --input-column."
        )
    return examples


def _bare_inputs(source: str, columns: Columns) -> Examples | None:
    """None for the sources that could also hold labels."""
    path = sources.local_path(source)
    if not source.strip():
        raise LayerkeepError(f"The input is empty. Give a file, a folder or a {columns.kind}.")
    with sources.explained(source):
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a text too long to be a name)
            return _literal(source, path) if columns.kind == "text" else None
        if columns.input:
            return None
        if columns.kind == "text":
            if path.suffix.lower() in IMAGE_ENDINGS or (path.is_dir() and _has_only_images(path)):
                raise LayerkeepError(f"The model takes texts, and {source} holds images. Give a table.")
            return _lines(path, columns) if path.is_file() and table_ending(path) == ".txt" else None
        if path.is_dir():
            if files := list(images_under(path)):
                warn_of_unread(path, files)
            return Examples("image", files) if files else None
        is_data = table_ending(path) in (*TABLE_ENDINGS, *LOOSE_ENDINGS, ".npz", ".xls", ".ods")
        return None if is_data else Examples("image", [path])


def _has_only_images(folder: Path) -> bool:
    return not tables_in(folder) and any(images_under(folder))


def _literal(source: str, path: Path) -> Examples | None:
    # "and/or" is a text, so a name on the Hub needs its split here.
    if sources.matching_files(source) or (":" in source and is_hub_name(source)):
        return None
    if _looks_like_a_path(source, path):
        raise LayerkeepError(
            f"There is no file or folder {source!r}. Correct the name; or, if it is the text to classify, "
            "put it into a table under the header text."
        )
    return Examples("text", [plain_text(source, GIVEN_TEXT)], places=[GIVEN_TEXT])


def _looks_like_a_path(source: str, path: Path) -> bool:
    words, ending = len(source.split()), table_ending(path)
    if "://" in source:
        return False
    in_a_folder = path.parent != Path() and os.path.isdir(path.parent)  # noqa: PTH112
    if words > 1:
        return ending in sources.FILE_ENDINGS and (words <= 3 or in_a_folder)
    is_rooted = bool(re.match(r"(\.{0,2}|~|[A-Za-z]:)[/\\]|.*[/\\]$", source))
    return (
        is_rooted or in_a_folder or bool(difflib.get_close_matches(ending, sources.FILE_ENDINGS, cutoff=0.75))
    )


def _lines(path: Path, columns: Columns) -> Examples | None:
    """A text on each line, unless the file is a table, as Excel's "Unicode Text" is."""
    rows = [(number, line) for number, line in enumerate(lines_of(path), start=1) if line.strip()]
    head = [line for _, line in rows[:6]]
    if len(head) > 1 and column_key(head[0]) == "text":
        warn(f"Took the first line of {path}, {head[0].strip()!r}, for a header and not for a text.")
        return None
    for place, (line, below) in enumerate(itertools.pairwise(head)):
        # Only a table with tabs is sure enough to have a title.
        if any(_is_header(line, below, separator, columns) for separator in ("\t" if place else "\t,;")):
            return None
    places = [f"{path}, row {number}" for number, _ in rows]
    return Examples("text", list(map(plain_text, (line for _, line in rows), places)), places=places)


def _is_header(line: str, below: str, separator: str, columns: Columns) -> bool:
    """A sentence such as "Call, text, or write" also has a cell that reads "text"."""
    cells = line.replace('"', "").split(separator)
    is_prose = separator != "\t" and f"{separator} " in line and columns.recognised(cells) < 2
    is_as_wide = below.count(separator) >= (1 if separator == "\t" else len(cells) - 1)
    return len(cells) > 1 and columns.surely_named(cells) and is_as_wide and not is_prose
