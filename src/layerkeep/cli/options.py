"""Options that several commands share."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from layerkeep.system.errors import LayerkeepError

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The model folder.")]
LabelledData = Annotated[
    str, typer.Argument(metavar="DATA", help="An image folder by class, a table, or a data set's name.")
]
InputColumn = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="The inputs' column. Repeat it to join texts. Default: detected."),
]
LabelColumn = Annotated[
    str | None, typer.Option(metavar="NAME", help="The labels' column. Default: detected.")
]
LabelSeparator = Annotated[
    str | None, typer.Option(metavar="SIGN", help="What stands between a sample's labels, if it has several.")
]
VersionNumber = Annotated[
    int | None, typer.Option("--version", metavar="N", help="Default: the current one.")
]
Reject = Annotated[
    float | None,
    typer.Option(
        metavar="SHARE", help="Turn away unfamiliar inputs, and this share of known ones, as in 0.05."
    ),
]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document on standard output.")]
Device = Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")]
DataDir = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The folder of data sets. Default: $LAYERKEEP_DATA, else download."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a recipe key, as in seed=1. May be repeated."),
]
TensorBoard = Annotated[bool, typer.Option("--tensorboard", help="Log to DIR/tensorboard.")]


def parse_overrides(texts: list[str] | None) -> dict[str, Any]:
    return dict(map(_parse_override, texts or []))


def _parse_override(text: str) -> tuple[str, Any]:
    """The value is TOML, or else a bare string. No value removes the key."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise LayerkeepError(f"--set takes KEY=VALUE, as in training.lr=0.01, not {text!r}.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except RecursionError:
        raise LayerkeepError(f"The setting of {key} is nested too deep. Flatten it.") from None
    except ValueError:
        return key, value or None
