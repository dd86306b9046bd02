"""What a folder holds: images by class, splits, or the shards of a table."""

import itertools
import os
import re
from pathlib import Path

from layerkeep.data.readers.listing import (
    entries,
    images_under,
    is_image,
    warn_of_images_outside,
    warn_of_unread,
)
from layerkeep.data.readers.table_files import LOOSE_ENDINGS, TABLE_ENDINGS, table_ending
from layerkeep.data.readers.workbooks import WORKBOOK_ENDINGS
from layerkeep.system.errors import LayerkeepError, warn
from layerkeep.system.user_text import listing

_SPLITS = {"train", "test", "val", "valid", "validation", "dev", "eval"}


def image_subfolders(root: Path) -> list[Path]:
    """The subfolders with an image at some depth."""
    above = frozenset({os.path.realpath(root)})
    paths = entries(root) if root.is_dir() else []
    return [path for path in paths if path.is_dir() and any(images_under(path, above))]


def images_by_subfolder(root: Path) -> dict[str, list[Path]]:
    above = frozenset({os.path.realpath(root)})
    found = {folder.name: list(images_under(folder, above)) for folder in image_subfolders(root)}
    if root.is_dir():
        warn_of_unread(root, itertools.chain(filter(is_image, entries(root)), *found.values()))
    return found


def images_by_class(root: Path) -> dict[str, list[Path]]:
    classes, loose = images_by_subfolder(root), list(filter(is_image, entries(root)))
    if loose and not classes:
        raise LayerkeepError(
            f"The images in {root} have no classes. Put them into one subfolder for each class, "
            "or list them with their labels in a table."
        )
    if len(classes) > 1 and {name.lower() for name in classes} <= _SPLITS:
        raise LayerkeepError(
            f"The folders {', '.join(classes)} in {root} look like splits, not classes. "
            "Give one of them, with a subfolder for each class."
        )
    _question_depth(root, classes)
    if loose:
        warn(f"Left out {len(loose)} of the images, such as {loose[0]}, as they lie in no class's subfolder.")
    return classes


def _question_depth(root: Path, classes: dict[str, list[Path]]) -> None:
    """The classes may lie a level further down, as when an archive unpacks into a folder of its own."""
    if not classes or any(file.parent.parent == root for files in classes.values() for file in files):
        return
    if len(classes) == 1:
        raise LayerkeepError(
            f"Cannot tell whether {root / min(classes)} is one class or holds the classes. If it holds "
            "them, give that folder. If it is a class, put some of its images directly in it."
        )
    inner = [{file.relative_to(root).parts[1] for file in files} for files in classes.values()]
    if len(shared := sorted(set.intersection(*inner))) > 1:
        raise LayerkeepError(
            f"Cannot tell whether {listing(list(classes), 3)} in {root} are the classes, or "
            f"{listing(shared, 3)}, which each of them holds. For the latter, give one of the folders. For "
            "the former, put some images directly in a class's folder."
        )


def split_folder(root: Path, split: str) -> Path | None:
    """The subfolder of that name, unless it is a class: a train is also a vehicle."""
    folder = next((path for path in entries(root) if path.name.lower() == split and path.is_dir()), None)
    if folder is None:
        return None
    others = {path.name.lower() for path in image_subfolders(root)} - {split}
    if others and not others & _SPLITS:
        if image_subfolders(folder) and not any(map(is_image, entries(folder))):
            raise LayerkeepError(
                f"Cannot tell whether {folder} is a split or a class beside {min(others)!r}. "
                "If it is a split, give that folder. If it is a class, put some of its images directly in it."
            )
        return None
    return folder if image_subfolders(folder) or tables_in(folder) else None


def question_splits(root: Path) -> None:
    warn_of_images_outside(root, (path for path in entries(root) if path.name.lower() in _SPLITS))


def question_shards(tables: list[Path]) -> None:
    """Another shard may have been saved in a format that is not taken from a folder."""
    stems = {_stem(path) for path in tables}
    patterns = set(map(_without_numbers, stems))
    if others := [
        str(path)
        for path in entries(tables[0].parent)
        if table_ending(path) in TABLE_ENDINGS + LOOSE_ENDINGS
        and _stem(path) not in stems
        and _without_numbers(_stem(path)) in patterns
    ]:
        raise LayerkeepError(
            f"{listing(others)} may belong to the same table as {tables[0].name}, but has another format. "
            "Save all parts in one format, or move the others elsewhere."
        )


def _stem(table: Path) -> str:
    return table.name.lower().rpartition(table_ending(table))[0]


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def tables_in(folder: Path) -> list[Path]:
    """Beside other tables, a workbook is their original or someone's notes."""
    tables = [path for path in entries(folder) if table_ending(path) in TABLE_ENDINGS and path.is_file()]
    return [path for path in tables if table_ending(path) not in WORKBOOK_ENDINGS] or tables


def split_tables(folder: Path, split: str) -> list[Path]:
    """The tables named after a split: in the folder, or in its `data` as on the Hugging Face Hub."""
    for place in filter(Path.is_dir, (folder, folder / "data")):
        if tables := [path for path in tables_in(place) if path.name.lower().startswith(split)]:
            if len({"".join(path.suffixes[-2:]).lower() for path in tables}) > 1:
                return shards(tables)  # They may be one table in two formats.
            return tables
    return []


def shards(tables: list[Path]) -> list[Path]:
    """The tables, provided that their names differ only in numbers."""
    if len({_without_numbers(path.name.lower()) for path in tables}) > 1:
        raise LayerkeepError(
            f"{tables[0].parent} holds several tables, such as {tables[0].name} and {tables[-1].name}. "
            "Give the file that you mean, or a quoted pattern such as 'part-*.csv'."
        )
    return tables
