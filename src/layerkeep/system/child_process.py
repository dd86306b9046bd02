"""Running another program in place of this one: it gets our files and signals, and we end as it did."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NoReturn

from layerkeep.system.errors import explaining

_FROM_KEYS = ("SIGINT", "SIGQUIT")
_PASSED_ON = (*_FROM_KEYS, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
# Dying of any other might leave a core dump of the wrong process.
_REPEATED = ("SIGINT", "SIGTERM", "SIGHUP")


def run_in_place(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Its exit status, or minus the signal that ended it."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, _frame: object) -> None:
        if child is None:
            early.append(number)
        elif not (number in _signals(_FROM_KEYS) and _hears_the_keyboard()):
            child.send_signal(number)

    with ExitStack() as undo:
        for number in _signals(_PASSED_ON):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup, which the child inherits
                undo.callback(signal.signal, number, signal.signal(number, pass_on))
        remedy = "Check its name, and that its environment is active."
        with explaining((OSError,), f"Cannot start {command[0]!r}", remedy):
            child = subprocess.Popen(command, env=environment, close_fds=False)
        for missed in early:
            child.send_signal(missed)
        return child.wait()


def exit_like(status: int) -> NoReturn:
    """A shell's loop stops on Ctrl-C only if the program has died of the signal."""
    if -status in _signals(_REPEATED):
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)


def _signals(names: Sequence[str]) -> list[signal.Signals]:
    return [each for each in signal.Signals if each.name in names]


def _hears_the_keyboard() -> bool:
    """Then the child has had the same Ctrl-C, and a second would interrupt its cleaning up."""
    if sys.platform == "win32":
        return True
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
