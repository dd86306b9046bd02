"""`layerkeep export`"""

from pathlib import Path
from typing import Annotated

import typer

from layerkeep.cli.notices import only_results_on_stdout, print_note
from layerkeep.cli.options import Folder, JsonFlag, VersionNumber
from layerkeep.cli.output import print_json, print_line
from layerkeep.system.user_text import listing


def export(
    folder: Folder,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    version: VersionNumber = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Write one ONNX graph.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a version as files that need no layerkeep."""
    from layerkeep.apps.classifier.export.exporting import export_version

    with only_results_on_stdout():
        version, files = export_version(folder, out, version, onnx=onnx)
    if as_json:
        print_json({"version": version, "folder": str(out), "files": files})
    else:
        print_line(f"Exported version {version} to {out}: {listing(files)}.")
    if "backbone" in files:
        print_note("Its README.md shows how to run it. For a single model, export with --onnx.")
