"""Runs as each Python process of a protected command starts, and waits for a Trainer to be made.

That Python may be an old one, in an environment without layerkeep. So this file needs only the standard
library, and lends the process the package that it lies in, without the packages beside that.
"""

import contextlib
import functools
import importlib
import importlib.machinery
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

VARIABLE = "LAYERKEEP_PROTECT"
OLDEST = {"Python": (3, 11), "torch": (2, 11), "transformers": (5, 0)}

_HERE = Path(__file__).parent
_SOURCE = _HERE.parents[3]
_CALLBACKS = "transformers.trainer_callback"


class Run:
    """The callback's options, our version, and a folder in which the processes note how far they came."""

    def __init__(self, variable: str) -> None:
        given = json.loads(variable)
        self.options, self.version, self._notes = given["options"], given["version"], Path(given["notes"])

    def note(self, stage: str, text: str = "") -> None:
        with contextlib.suppress(OSError):  # a process may outlive the command, and stays protected
            (self._notes / stage).write_text(text, encoding="utf-8", errors="backslashreplace")

    def unfit(self, cause: object) -> Exception:
        message = (
            f"The environment of {sys.executable} cannot protect a training: {cause}. Install layerkeep "
            "there with its [hf] extra, which brings all that it needs."
        )
        self.note("stopped", message)
        return RuntimeError(message)


class _Finder:
    def __init__(self, run: Run) -> None:
        self._run = run

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == "layerkeep":
            return importlib.machinery.PathFinder.find_spec(name, [str(_SOURCE)])
        if name != _CALLBACKS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def find_distributions(self, context: Any = None) -> "list[Any]":
        if getattr(context, "name", None) != "layerkeep":
            return []
        from importlib import metadata

        files = {"METADATA": f"Name: layerkeep\nVersion: {self._run.version}\n"}
        members = {"read_text": staticmethod(files.get), "locate_file": _SOURCE.joinpath}
        return [type("Lent", (metadata.Distribution,), members)()]

    def _execute(self, execute: "Callable[[Any], None]", module: Any) -> None:
        execute(module)
        if module.__name__ != _CALLBACKS:  # an archive has one loader for all its modules
            return
        # Every trainer makes one of these, even a subclass that skips Trainer.__init__.
        plain = module.CallbackHandler.__init__

        @functools.wraps(plain)
        def initialise(*arguments: Any, **options: Any) -> None:
            _protect_trainers(self._run)
            plain(*arguments, **options)

        module.CallbackHandler.__init__ = initialise


@functools.lru_cache(maxsize=1)
def _protect_trainers(run: Run) -> None:
    try:
        for name, oldest in OLDEST.items():
            version = sys.version.split()[0] if name == "Python" else __import__(name).__version__
            if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
                raise ImportError(f"it has {name} {version}, and {oldest[0]}.{oldest[1]} is the least")
        from layerkeep.integrations.command.adding import protect_trainers
    except ImportError as error:
        raise run.unfit(error) from error
    protect_trainers(run)


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry) != _HERE]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    if VARIABLE in os.environ:
        _run = Run(os.environ[VARIABLE])
        sys.meta_path.insert(0, _Finder(_run))
        _run.note("started")
    _run_the_hidden_sitecustomize()
