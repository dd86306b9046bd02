"""Showing the stages of a long preparation: a bar on a terminal, and elsewhere a line for each."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import track

_Item = TypeVar("_Item")
_IS_SHOWN = ContextVar("is_shown", default=False)


@contextmanager
def showing_progress(is_shown: bool) -> Iterator[None]:
    before = _IS_SHOWN.set(is_shown)
    try:
        yield
    finally:
        _IS_SHOWN.reset(before)


def tracked(items: Iterable[_Item], stage: str) -> Iterable[_Item]:
    """Outside `showing_progress`, it shows nothing."""
    if not _IS_SHOWN.get():
        return items
    if (console := Console(stderr=True)).is_terminal:
        return track(items, stage, console=console, transient=True)
    console.out(f"layerkeep: {stage}.", highlight=False)
    return items
