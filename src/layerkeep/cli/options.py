"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The model folder.")]
LabelledData = Annotated[
    str, typer.Argument(metavar="DATA", help="An image folder by class, a table, or a data set's name.")
]
InputColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The inputs' column. Default: detected.")
]
LabelColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The labels' column. Default: detected.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document on standard output.")]
Device = Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")]
DataDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The folder of data sets. Default: $LAYERKEEP_DATA, else download."),
]
