"""The one error type and the one warning type that users meet."""

import contextlib
import difflib
import warnings
from collections.abc import Iterable, Iterator


class LayerkeepError(ValueError):
    """A mistake in what layerkeep was given. The message names the cause and the remedy."""


class LockedError(LayerkeepError):
    """A state's private probes are locked, and no key fits."""


class NotFiniteError(LayerkeepError):
    """A model's output or a derivative of its loss is NaN or infinite."""


class LayerkeepWarning(UserWarning):
    """The call went through, but its result may not be what was meant."""


def warn(message: str, stacklevel: int = 2) -> None:
    """Give a `LayerkeepWarning`. `stacklevel` counts as if the caller had called `warnings.warn`."""
    warnings.warn(message, LayerkeepWarning, stacklevel=stacklevel + 1)


@contextlib.contextmanager
def explaining(kinds: tuple[type[Exception], ...], failure: str, remedy: str) -> Iterator[None]:
    """Turn those kinds of error into "failure (cause). remedy". Our own are explained already."""
    try:
        yield
    except LayerkeepError:
        raise
    except kinds as error:
        raise LayerkeepError(f"{failure} ({error}). {remedy}") from error


def unknown_choice(kind: str, given: object, choices: Iterable[str]) -> LayerkeepError:
    """The error for a name that is not among `choices`, with the nearest valid one."""
    valid = list(choices)
    nearest = difflib.get_close_matches(str(given), valid, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return LayerkeepError(f"Unknown {kind} {given!r}.{hint} Choose from: {', '.join(valid)}.")
