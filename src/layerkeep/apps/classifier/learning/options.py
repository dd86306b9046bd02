"""The options of `layerkeep learn`, and how a folder records those of its first run. Free of torch."""

import hashlib
import math
import os
from dataclasses import dataclass
from pathlib import Path

from layerkeep.apps.classifier.folder.manifest import Origin, Source
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.files import sha256_of

_MOST = 10**9


@dataclass(frozen=True)
class UpdateOptions:
    """`replay` is the number of samples kept from now on; None leaves it as it was.

    Without `epochs`, the backbone stays as it is.
    """

    budget: float | None = None
    replay: int | None = None
    epochs: int | None = None
    seed: int = 0
    device: str = "auto"
    force: bool = False

    def __post_init__(self) -> None:
        if self.budget is not None and not 0 < self.budget < math.inf:
            raise LayerkeepError(f"--budget must be above 0, as in 0.001 nats; got {self.budget}.")
        for name in ("replay", "epochs", "seed"):
            if (getattr(self, name) or 0) < 0:
                raise LayerkeepError(f"--{name} must be 0 or more; got {getattr(self, name)}.")
        for name in ("replay", "epochs"):
            if (getattr(self, name) or 0) > _MOST:
                raise LayerkeepError(f"--{name} must be at most {_MOST}; got {getattr(self, name)}.")


@dataclass(frozen=True)
class StartOptions:
    """The options of `layerkeep learn` that only a new folder uses."""

    model: str | None = None
    calibration: str | None = None
    classes: Path | None = None
    weights: Path | None = None
    image_size: int | None = None
    max_length: int | None = None

    def require_same(self, origin: Origin, folder: Path) -> None:
        """A monthly script may repeat the options of its first run, but cannot change them."""
        for option, given in vars(self).items():
            recorded = getattr(origin, option)
            if given is None or _same(recorded, given):
                continue
            flag = f"--{option.replace('_', '-')}"
            value = recorded.name if isinstance(recorded, Source) else recorded
            started = f"without {flag}" if recorded is None else f"with another {flag} ({value})"
            raise LayerkeepError(
                f"{folder} was started {started}, and cannot change to {given}. "
                f"Leave {flag} out to go on with this folder, or learn into a new one."
            )


def portable_name(source: str | Path) -> str:
    """The last part of a path; any other name as it is."""
    text = str(source)
    path = Path(os.path.abspath(text))  # noqa: PTH100 (a link keeps its own name)
    is_path = Path(text).is_absolute() or text.startswith((".", "~")) or path.exists()
    # A file's name need not be valid Unicode, and JSON must be.
    return (path.name if is_path else text).encode(errors="replace").decode()


def source_of(given: str | Path) -> Source:
    path = Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib raises for an unknown user)
    files = [path] if path.is_file() else sorted(path.glob("*.safetensors"))
    digest = hashlib.sha256("".join(map(sha256_of, files)).encode()).hexdigest()
    return Source(name=portable_name(given), sha256=digest if files else None)


def _same(recorded: Source | str | int | None, given: str | Path | int) -> bool:
    if isinstance(given, int):
        return recorded == given
    if not isinstance(recorded, Source):
        return recorded in (portable_name(given), Path(given).name)
    other = source_of(given)
    if recorded.sha256 and other.sha256:
        return recorded.sha256 == other.sha256
    # The folder may have moved to a machine that lacks the file.
    return recorded.name == other.name or (recorded.sha256 is not None and recorded.name == Path(given).name)
