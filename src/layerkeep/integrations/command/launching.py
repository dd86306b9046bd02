"""Running a command so that its Trainers are protected, and learning whether they were."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from layerkeep.integrations.command.startup import sitecustomize
from layerkeep.system.child_process import run_in_place
from layerkeep.system.errors import LayerkeepError

# By the furthest stage that any process has noted.
_WHY_UNPROTECTED = {
    "trainer": "The command made a Trainer, but its training never began.",
    "started": (
        "No Python process of the command that layerkeep reached made a Hugging Face Trainer. For a loop of "
        "your own or Lightning, use a Keeper in the script."
    ),
}
_OUT_OF_REACH = (
    "layerkeep cannot reach a Python that runs with -I, -E or -S, with another PYTHONPATH, in a container "
    "or on another machine. Put `layerkeep protect --` directly before the command that trains."
)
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
        additions = {
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
            sitecustomize.VARIABLE: json.dumps({"options": options, "notes": notes}),
        }
        return run_in_place(command, os.environ | additions), _fault(Path(notes))


def _fault(notes: Path) -> str | None:
    if (stopped := notes / "stopped").exists():
        return f"A training was stopped before its first step. {stopped.read_text('utf-8', 'replace')}"
    if (notes / "protected").exists():
        return None
    stage = next((stage for stage in _WHY_UNPROTECTED if (notes / stage).exists()), None)
    causes = [_WHY_UNPROTECTED[stage] if stage else "The command started no Python that layerkeep reached."]
    return " ".join(["Nothing was protected.", *causes, *[_OUT_OF_REACH] * (stage != "trainer")])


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
