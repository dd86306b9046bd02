"""Writing a model into a new or empty folder, so that no failure or kill leaves a part that loads."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from layerkeep.models.loading import explained_error
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.user_text import listing

_STAGING, _CONTENT, _MOVING, _LOCK = ".export.{}.tmp", "content", "moving.json", "lock"
_WEIGHTS = (".safetensors", ".onnx")


def require_empty(folder: Path) -> None:
    """What a killed write left there does not count."""
    problem = f"{folder} exists and is not an empty folder"
    if os.path.lexists(folder) and not folder.is_dir():
        raise LayerkeepError(f"{problem}: it is not a folder. Give a new or empty one.")
    if folder.is_dir() and (found := set(folder.iterdir()) - set(_leftovers(folder))):
        names = listing(sorted(entry.name for entry in found))
        raise LayerkeepError(f"{problem}. It holds other files: {names}. Give a new or empty one.")


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder, whose content becomes that of `folder` once the block ends without an error."""
    with explained_write(folder):
        require_empty(folder)
        _remove_leftovers(folder)
        # A folder that exists may be a mount point or the working folder, so it is filled, not replaced.
        exists = folder.exists()
        staging = (folder if exists else folder.parent) / _STAGING.format(secrets.token_hex(4))
        (content := staging / _CONTENT).mkdir(parents=True)
        try:
            with FileLock(staging / _LOCK):
                yield content
                share_weights(content)
                if exists:
                    _move_in(staging, folder)
                else:
                    content.rename(folder)
        finally:
            if exists:
                _remove_leftovers(folder)
            shutil.rmtree(staging, ignore_errors=True)


def explained_write(folder: Path) -> contextlib.AbstractContextManager[None]:
    remedy = "Check the free space and the permissions there."
    return explained_error(f"Could not write the model to {folder}", remedy)


def share_weights(folder: Path) -> None:
    """Give the files that safetensors made private the permissions of an ordinary one."""
    for file in folder.rglob("*.safetensors"):
        file.chmod(folder.stat().st_mode & 0o666)


def _move_in(staging: Path, folder: Path) -> None:
    """The weights come last, since nothing loads without them."""
    entries = sorted((staging / _CONTENT).iterdir(), key=lambda entry: (entry.suffix in _WEIGHTS, entry))
    (staging / _MOVING).write_text(json.dumps([entry.name for entry in entries]), encoding="utf-8")
    for entry in entries:
        entry.rename(folder / entry.name)


def _leftovers(folder: Path) -> Iterator[Path]:
    """The hidden folder of each write that no longer runs, after what an unfinished one had moved in."""
    for staging in folder.glob(_STAGING.format("*")):
        with contextlib.suppress(Timeout):
            with FileLock(staging / _LOCK, timeout=0), contextlib.suppress(OSError, ValueError):
                if waiting := set(os.listdir(staging / _CONTENT)):  # noqa: PTH208
                    moved = set(json.loads((staging / _MOVING).read_text(encoding="utf-8"))) - waiting
                    yield from (entry for entry in folder.iterdir() if entry.name in moved)
            yield staging


def _remove_leftovers(folder: Path) -> None:
    for entry in list(_leftovers(folder)):
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()
