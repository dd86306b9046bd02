"""Telling what a writer left in a model folder from what is someone else's, and clearing only the first."""

import shutil
from pathlib import Path

from layerkeep.apps.classifier.folder.manifest import MANIFEST, SHARED, VERSIONS, ModelFolder, read_manifest
from layerkeep.system.errors import LayerkeepError

LOCK = ".layerkeep.lock"
MARK = ".unfinished"
_UNFINISHED_MANIFESTS = f".{MANIFEST}.*.tmp"
_FINDER_FILE = ".DS_Store"


def _listed(path: Path) -> set[str]:
    versions = read_manifest(path).versions if (path / MANIFEST).exists() else []
    return {str(version.number) for version in versions}


def _marks(path: Path) -> list[Path]:
    return [mark for mark in (path / VERSIONS).glob(f"*{MARK}") if mark.stem.isdecimal()]


def refuse_other_content(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise LayerkeepError(f"{path} is a file. Give the model folder first, and then the data.")
    # In this order, a version that another writer commits meanwhile is still found marked or listed.
    stored = [entry for root in (VERSIONS, SHARED) for entry in (path / root).glob("*")]
    marked = {name for mark in _marks(path) for name in (mark.name, mark.stem)}
    listed = _listed(path)
    unknown = [
        entry for entry in stored if entry.name not in {*marked, *listed, _FINDER_FILE} and entry.exists()
    ]
    if listed:
        if unlisted := [entry for entry in unknown if entry.name.isdecimal()]:
            raise LayerkeepError(
                f"{path / MANIFEST} does not list {unlisted[0]}, so it may be an old copy. "
                "Restore the newest one, or move that version out of the folder."
            )
        return
    own = {
        LOCK,
        _FINDER_FILE,
        *(root for root in (VERSIONS, SHARED) if (path / root).is_dir() and not unknown),
    }
    other = [entry.name for entry in path.iterdir() if not entry.match(_UNFINISHED_MANIFESTS)]
    if foreign := set(other) - own:
        raise LayerkeepError(
            f"{path} holds {min(foreign)} and is not a model folder: it has no {MANIFEST}. "
            "Give a new or empty folder first, and then the data."
        )


def remove_leftovers(path: Path) -> None:
    # Asking the disk, since Ctrl-C can come between a commit and any note of it.
    listed = _listed(path)
    for mark in _marks(path):
        for root in (VERSIONS, SHARED):
            if mark.stem not in listed and (path / root / mark.stem).exists():
                shutil.rmtree(path / root / mark.stem)
        mark.unlink()
    for temporary in path.glob(_UNFINISHED_MANIFESTS):
        temporary.unlink()


def remove_unused_shares(folder: ModelFolder) -> None:
    versions = folder.manifest.versions
    used = {name for version in versions if not folder.is_deleted(version) for name in version.shared}
    for name in {name for version in versions for name in version.shared} - used:
        file = folder.path / SHARED / name
        if file.resolve().is_relative_to(folder.path.resolve()):
            file.unlink(missing_ok=True)


def remove_traces(path: Path, made: bool) -> None:
    """Of a first update that failed."""
    for root in (VERSIONS, SHARED):
        if (path / root).exists():
            (path / root).rmdir()
    (path / LOCK).unlink(missing_ok=True)
    if made:
        path.rmdir()
