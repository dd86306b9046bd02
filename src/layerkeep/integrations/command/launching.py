"""Running a command so that its Trainers are protected, and learning whether they were."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from layerkeep.integrations.command.startup import sitecustomize
from layerkeep.system.child_process import run_in_place
from layerkeep.system.errors import LayerkeepError

_OUT_OF_REACH = (
    "layerkeep cannot reach a Python that runs with -I, -E or -S, with another PYTHONPATH, in a container "
    "or on another machine."
)
# By the furthest stage that any process has noted.
_WHY_UNPROTECTED = {
    "began": "A training failed before its first step.",
    "trainer": "The command made a Trainer, but its training never began.",
    "started": (
        "layerkeep saw no Hugging Face Trainer being made. A loop of your own, or Lightning, needs a Keeper "
        f"in the script. And {_OUT_OF_REACH}"
    ),
}
_PYTHON = re.compile(r"python[\d.]*t?(\.exe)?")
# Python's options up to one that makes it ignore PYTHONPATH or sitecustomize.
_ISOLATING = re.compile(r"(?:-[bBdiOPqRsuvx]+ |-[WX] ?\S+ )*-[bBdiOPqRsuvx]*([IES])")


def run_protected(command: Sequence[str], options: Mapping[str, Any]) -> tuple[int, str | None]:
    """The command's status, negative for a signal, and what went wrong with the protection, if anything.

    `options` are those of `KeeperCallback`.
    """
    _check_reach(command)
    with tempfile.TemporaryDirectory(prefix="layerkeep-", ignore_cleanup_errors=True) as notes:
        search_path = str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")
        run = {"options": options, "version": metadata.version("layerkeep"), "notes": notes}
        additions = {
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
            sitecustomize.VARIABLE: json.dumps(run),
        }
        return run_in_place(command, os.environ | additions), _fault(Path(notes))


def _fault(notes: Path) -> str | None:
    if (stopped := notes / "stopped").exists():
        return f"A training was stopped before its first step. {stopped.read_text('utf-8', 'replace')}"
    if (notes / "protected").exists():
        return None
    causes = (cause for stage, cause in _WHY_UNPROTECTED.items() if (notes / stage).exists())
    return f"Nothing was protected. {next(causes, f'No Python was seen to start. {_OUT_OF_REACH}')}"


def _check_reach(command: Sequence[str]) -> None:
    """What the command line shows is refused now, and not after hours of unprotected training."""
    if sitecustomize.VARIABLE in os.environ:
        raise LayerkeepError("This already runs under `layerkeep protect`. Leave out one of the two.")
    if any(word.startswith("PYTHONPATH=") and "$PYTHONPATH" not in word for word in command):
        raise LayerkeepError(
            "The command replaces PYTHONPATH, through which layerkeep reaches it. Set that first, as in "
            "`PYTHONPATH=... layerkeep protect -- ...`."
        )
    for words in (command, _interpreter(command[0])):
        for place, word in enumerate(words):
            if _PYTHON.fullmatch(Path(word).name) and (
                flag := _ISOLATING.match(" ".join(words[place + 1 :]))
            ):
                raise LayerkeepError(
                    f"The command starts Python with -{flag[1]}, which keeps layerkeep out, so nothing "
                    f"would be protected. Start it with {word} and without -{flag[1]}."
                )


def _interpreter(program: str) -> list[str]:
    """The words after a script's #!"""
    try:
        with Path(shutil.which(program) or program).open("rb") as file:
            line = file.readline(1024).decode(errors="replace")
    except OSError:  # starting it gives the better message
        return []
    return line[2:].split() if line.startswith("#!") else []
