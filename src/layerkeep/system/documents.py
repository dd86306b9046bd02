"""What the folders of models, runs, sweeps and profiles share: one writer at a time, and versioned JSON."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from filelock import BaseFileLock, FileLock, Timeout
from pydantic import BaseModel
from safetensors import SafetensorError

from layerkeep.system.errors import LayerkeepError, explaining
from layerkeep.system.files import atomic_write

_Document = TypeVar("_Document", bound=BaseModel)


def acquired(file: Path, remedy: str) -> BaseFileLock:
    """The lock on the folder of `file`, which is made if need be. It ends when its process dies."""
    file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(file, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise LayerkeepError(f"Another process is writing to {file.parent}. {remedy}") from None
    return lock


def read_document(path: Path, schema: type[_Document], newest: int, remedy: str) -> _Document:
    with explaining((OSError,), f"Cannot read {path}", remedy):
        content = path.read_bytes()
    try:
        document = json.loads(content)
        version = document.get("format_version") if isinstance(document, dict) else None
        if not (isinstance(version, int) and version > newest):
            return schema.model_validate(document)
    except (ValueError, RecursionError) as error:
        raise LayerkeepError(f"{path} is damaged, or not from layerkeep. {remedy}") from error
    raise LayerkeepError(
        f"{path} has format version {version}, and this layerkeep reads up to {newest}. Upgrade layerkeep."
    )


class DocumentFolder:
    KIND: ClassVar[str]
    FORMAT_VERSION: ClassVar[int]
    MARKS: ClassVar[tuple[str, ...]]
    """Patterns of the files that show a folder to be of this kind. The first is its main document."""
    ON_REPEAT: ClassVar[str]
    """What the command does when it is repeated after a failed write."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def exists(self) -> bool:
        return (self.path / self.MARKS[0]).is_file()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold a folder that is empty or has one of the `MARKS`."""
        path = self.path
        # FileLock and any clean-up would both leave traces in a folder that is not ours.
        content = {each.name for each in path.glob("[!.]*")}
        if content and not any(any(path.glob(mark)) for mark in self.MARKS):
            cause = f"{path} holds {min(content)} and is not a {self.KIND} folder"
            raise LayerkeepError(f"{cause}. Give --out a new or empty folder.")
        with explaining(
            (OSError,), f"Cannot use {path} as a {self.KIND} folder", "Choose another with --out."
        ):
            lock = acquired(path / ".lock", "Wait for it, or choose another --out.")
        try:
            yield
        finally:
            lock.release()

    def _read(self, name: str, schema: type[_Document], remedy: str) -> _Document:
        return read_document(self.path / name, schema, self.FORMAT_VERSION, remedy)

    def _write(self, name: str, document: dict[str, Any]) -> None:
        with self._writing(name) as temporary:
            temporary.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        """Yield a temporary file, which takes that name once it is whole."""
        with self._reporting_failure():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self.path / name) as temporary:
                yield temporary

    def _reporting_failure(self) -> contextlib.AbstractContextManager[None]:
        remedy = f"Make room or allow writing there, then repeat the command: {self.ON_REPEAT}."
        return explaining((OSError, SafetensorError), f"Cannot write to {self.path}", remedy)
