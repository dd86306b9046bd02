"""`layerkeep rollback`"""

import shlex
from typing import Annotated

import typer

from layerkeep.cli.options import Folder, JsonFlag
from layerkeep.cli.output import print_json, print_line


def rollback(
    folder: Folder,
    version: Annotated[
        int | None,
        typer.Argument(metavar="[VERSION]", help="Default: the one that the current version came from."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Go to another version of the model in DIR. Later versions stay, and can be returned to."""
    from layerkeep.apps.classifier.folder.writer import roll_back

    previous, current = roll_back(folder, version)
    if as_json:
        print_json({"version": current, "previous": previous})
    elif previous == current:
        print_line(f"{folder} is already at version {current}.")
    else:
        back = shlex.join(["layerkeep", "rollback", str(folder), str(previous)])
        print_line(f"{folder} is now at version {current}. To return: {back}")
