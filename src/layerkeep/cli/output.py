"""Results go to standard output, and everything else to standard error."""

import contextlib
import json
import logging
import warnings
from collections.abc import Iterator
from typing import Any

from rich.console import Console

# No markup: paths and names from users may hold square brackets.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_error(error: Exception) -> None:
    stderr.print(f"Error: {error}", style="red")


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(record.getMessage())


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    stderr.print(f"Warning: {message}", style="yellow")


@contextlib.contextmanager
def notices_on_stderr() -> Iterator[None]:
    """Show the library's log and warnings as plain sentences, without file names or source lines."""
    logger, handler = logging.getLogger("layerkeep"), _StderrHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
