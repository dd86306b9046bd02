"""Changing a model folder, all or nothing.

A new version is written where nothing refers to it, beside a mark that says it is unfinished. Replacing
layerkeep.json commits it. Only a version that is marked and not listed is ever deleted, and shared files
only once the user has deleted every version that used them.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from safetensors import SafetensorError

from layerkeep.apps.classifier.folder.leftovers import (
    LOCK,
    MARK,
    refuse_other_content,
    remove_leftovers,
    remove_traces,
    remove_unused_shares,
)
from layerkeep.apps.classifier.folder.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    SHARED,
    VERSIONS,
    Manifest,
    ModelFolder,
    Origin,
    Provenance,
    Version,
)
from layerkeep.system.documents import acquired
from layerkeep.system.errors import LayerkeepError, explaining
from layerkeep.system.files import atomic_write, sha256_of, sync_folder


class Writer:
    """Made by `writing`, and valid inside its block."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.existing = ModelFolder(path) if (path / MANIFEST).exists() else None
        self._versions = list(self.existing.manifest.versions) if self.existing else []
        self._current = self.existing.manifest.current if self.existing else None

    def add(self, provenance: Provenance, save: Callable[[Path], Collection[str]]) -> Version:
        """Let `save` fill the folder of a version that follows the current one. `commit` makes it count.

        `save` may also fill shared/NUMBER. It returns the shared files and folders that the version uses.
        """
        number = len(self._versions) + 1
        place = self.path / VERSIONS / str(number)
        with _explained_failure(self.path):
            place.parent.mkdir(exist_ok=True)
            mark = place.with_suffix(MARK)
            mark.touch()
            sync_folder(place.parent)
            place.mkdir()
            own = self.path / SHARED / str(number)
            own.mkdir(parents=True)
            used, mode = set(save(place)), mark.stat().st_mode
            checksums = _seal(place, mode)
            shared = {f"{number}/{name}": checksum for name, checksum in _seal(own, mode).items()}
        inherited = self._versions[self._current - 1].shared if self._current else {}
        shared |= {name: each for name, each in inherited.items() if {name, name.rpartition("/")[0]} & used}
        version = Version(
            **dict(provenance),
            number=number,
            parent=self._current,
            created=datetime.now(UTC).replace(microsecond=0),
            layerkeep=metadata.version("layerkeep"),
            sha256=checksums,
            shared=shared,
        )
        self._versions.append(version)
        self._current = number
        return version

    def commit(self, origin: Origin, current: int) -> None:
        manifest = Manifest(
            format_version=FORMAT_VERSION, origin=origin, current=current, versions=self._versions
        )
        if self.existing and self.existing.manifest.versions == self._versions:
            manifest.format_version = self.existing.manifest.format_version  # a rollback upgrades nothing
        text = manifest.model_dump_json(indent=2)
        try:
            # JSON has no NaN, and a list that cannot be read again would lose every version.
            Manifest.model_validate_json(text)
        except ValueError as error:
            raise LayerkeepError(
                f"The update's figures are not finite, so {self.path} is unchanged. Check the data, or "
                "give a --budget."
            ) from error
        with _explained_failure(self.path), atomic_write(self.path / MANIFEST) as temporary:
            temporary.write_text(text + "\n", encoding="utf-8")
        with contextlib.suppress(OSError):  # left to the next writer
            remove_unused_shares(ModelFolder(self.path))


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Writer]:
    """Hold the folder, which may be new, for one writer."""
    with _explained_failure(path):
        # The lock and the clean-up would both leave marks in a folder that is not ours.
        refuse_other_content(path)
        made = not path.exists()
        lock = acquired(path / LOCK, "Wait for it to end, then repeat the command.")
    try:
        with _explained_failure(path):
            remove_leftovers(path)
        yield Writer(path)
    finally:
        # What cannot be removed now is left to the next writer.
        with contextlib.suppress(OSError, LayerkeepError):
            remove_leftovers(path)
            if not (path / MANIFEST).exists():
                remove_traces(path, made)
        lock.release()


def _explained_failure(path: Path) -> contextlib.AbstractContextManager[None]:
    remedy = "It is unchanged. Make room or allow writing there, then repeat the command."
    return explaining((OSError, SafetensorError), f"Cannot write to {path}", remedy)


def _seal(place: Path, mode: int) -> dict[str, str]:
    """Bring every file to the disk, with the permissions of any new file, and return the checksums."""
    checksums = {}
    for path in sorted(place.rglob("*")):
        if path.is_dir():
            sync_folder(path)
            continue
        path.chmod(mode)  # safetensors makes its files private
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        checksums[path.relative_to(place).as_posix()] = sha256_of(path)
    sync_folder(place)
    sync_folder(place.parent)
    return checksums


def roll_back(path: Path, number: int | None = None) -> tuple[int, int]:
    """Make a version current, by default the one that the current came from. Returns the old and the new."""
    ModelFolder(path)  # a writer would make a missing folder
    with writing(path) as writer:
        folder = ModelFolder(path)
        manifest = folder.manifest
        number = manifest.in_use.parent if number is None else number
        if number is None:
            raise LayerkeepError(f"{path} is at its first version. To start over, learn into a new folder.")
        folder.verified(folder.version(number))
        writer.commit(manifest.origin, number)
    return manifest.current, number
