"""Reading the folder of a model's versions, which docs/reference/folder-formats.md describes.

A listed version never changes, so readers need no lock and write nothing. Nothing here imports torch.
"""

import os
from pathlib import Path, PurePosixPath
from typing import Literal, Self

from pydantic import AwareDatetime, BaseModel, model_validator

from layerkeep.apps.classifier.folder.update_summary import UpdateSummary
from layerkeep.system.documents import read_document
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.files import sha256_of

FORMAT_VERSION = 3
MANIFEST = "layerkeep.json"
VERSIONS = "versions"
SHARED = "shared"
NETWORK = "network"
BACKBONE = "backbone"


def shared_beside(place: Path) -> Path:
    """From a version's folder, the one with the files that later versions may use too."""
    return place.absolute().parents[1] / SHARED


class Source(BaseModel):
    """A hub name, or the last part of a path with a checksum of what was there."""

    name: str
    sha256: str | None = None


class Origin(BaseModel):
    """What the first version was made from, without the paths of the machine that made it."""

    model: Source
    weights: Source | None = None
    classes: Source | None = None
    calibration: str | None = None
    image_size: int | None = None
    max_length: int | None = None


class TableLayout(BaseModel, frozen=True):
    """The options that say how a user's data is read."""

    input_columns: tuple[str, ...] = ()
    label_column: str | None = None
    label_separator: str | None = None


class Provenance(BaseModel):
    """What made a version."""

    action: Literal["adopt", "learn", "correct", "classes"]
    data: str
    settings: dict[str, bool | int | float | str | None]
    account: UpdateSummary
    layout: TableLayout = TableLayout()
    """As it was given to this command."""


class Version(Provenance):
    number: int
    parent: int | None
    created: AwareDatetime
    layerkeep: str
    sha256: dict[str, str]
    """By path inside the version's folder."""
    shared: dict[str, str] = {}
    """The checksums of the shared files that it uses, by path. That starts with their writer's number."""

    @model_validator(mode="after")
    def _files_are_inside(self) -> Self:
        paths = [PurePosixPath(name) for name in (*self.sha256, *self.shared)]
        if not self.sha256 or any(path.is_absolute() or ".." in path.parts for path in paths):
            raise ValueError("a version's files lie in its own folder")
        return self


class Manifest(BaseModel):
    format_version: int
    origin: Origin
    current: int
    versions: list[Version]

    @model_validator(mode="after")
    def _versions_form_a_tree(self) -> Self:
        for number, version in enumerate(self.versions, 1):
            if version.number != number or version.parent not in (None, *range(1, number)):
                raise ValueError("versions count from 1, and follow their parents")
        if not 1 <= self.current <= len(self.versions):
            raise ValueError("the current version is not listed")
        return self

    @property
    def in_use(self) -> Version:
        return self.versions[self.current - 1]

    def lineage(self, version: Version | None = None) -> list[Version]:
        """The versions that led to this or the current one, oldest first, without those rolled back."""
        line = [version or self.in_use]
        while line[-1].parent is not None:
            line.append(self.versions[line[-1].parent - 1])
        return line[::-1]

    def layout(self, version: Version | None = None) -> TableLayout:
        """Each option as it was last given on the way to this or the current version."""
        given = [each.layout.model_dump(exclude_defaults=True) for each in self.lineage(version)]
        return TableLayout(**{option: value for own in given for option, value in own.items()})

    def first_taught(self, version: Version | None = None) -> dict[str, int]:
        """For each class of this or the current version, the number of the one that first taught it."""
        taught: dict[str, int] = {}
        for each in self.lineage(version):
            earlier, taught = taught, {}
            for name, number in earlier.items():
                if (now := each.account.renamed.get(name, name)) is not None:
                    taught.setdefault(now, number)
            taught |= dict.fromkeys(each.account.new_classes, each.number)
        return taught

    def former_names(self, version: Version) -> dict[str, str]:
        """What each class that was renamed or merged is called in this version, unless its name is in use."""
        former: dict[str, str] = {}
        for each in self.lineage(version):
            renamed = each.account.renamed
            names = {old: renamed.get(now, now) for old, now in former.items()} | renamed
            former = {old: now for old, now in names.items() if now is not None}
        taught = self.first_taught(version)
        return {old: now for old, now in former.items() if old not in taught}


def read_manifest(folder: Path) -> Manifest:
    if not os.path.lexists(folder / MANIFEST) and (not folder.is_dir() or os.access(folder, os.X_OK)):
        cause = f"{folder} is not a model folder: it has no {MANIFEST}"
        cause = cause if os.path.lexists(folder) else f"There is no folder {folder}"
        raise LayerkeepError(f"{cause}. Give a folder that `layerkeep learn` made.")
    return read_document(folder / MANIFEST, Manifest, FORMAT_VERSION, "Restore it from a copy.")


class ModelFolder:
    """The folder as it was when this was made, whatever a writer has added since."""

    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, read_manifest(path)

    def version(self, number: int | None = None) -> Version:
        """By default the current one."""
        if number is None:
            return self.manifest.in_use
        if not 1 <= number <= len(self.manifest.versions):
            raise LayerkeepError(
                f"{self.path} has no version {number}. `layerkeep history` lists its versions."
            )
        return self.manifest.versions[number - 1]

    def network(self, number: int | None = None) -> Path:
        """Where that or the current version's classifier lies, verified, for `load_classifier`."""
        return self.verified(self.version(number), only_network=True) / NETWORK

    def verified(self, version: Version, only_network: bool = False) -> Path:
        """The version's folder, once its files match their checksums."""
        place = self._place(version)
        remedy = "Restore it from a copy, or choose another version with `layerkeep rollback DIR VERSION`."
        if not place.is_dir():
            raise LayerkeepError(f"Version {version.number} was deleted: there is no {place}. {remedy}")
        for root, checksums in ((place, version.sha256), (self.path / SHARED, version.shared)):
            for name, checksum in checksums.items():
                if only_network and not {NETWORK, BACKBONE} & set(name.split("/")):
                    continue
                try:
                    if sha256_of(root / name) != checksum:
                        raise LayerkeepError(
                            f"{root / name} is damaged: its checksum does not match. {remedy}"
                        )
                except OSError as error:
                    raise LayerkeepError(f"Cannot read {root / name} ({error.strerror}). {remedy}") from error
        return place

    def is_deleted(self, version: Version) -> bool:
        return not any((self._place(version) / name).is_file() for name in version.sha256)

    def size(self, version: Version) -> int | None:
        """The bytes that the version added to the folder; None where it was deleted."""
        files = [self._place(version) / name for name in version.sha256]
        files += [
            self.path / SHARED / name for name in version.shared if name.startswith(f"{version.number}/")
        ]
        return (
            None if self.is_deleted(version) else sum(file.stat().st_size for file in files if file.is_file())
        )

    def _place(self, version: Version) -> Path:
        return self.path / VERSIONS / str(version.number)
