"""Options that `audit`, `repair` and `merge` share."""

from pathlib import Path
from typing import Annotated

import typer

Base = Annotated[
    str, typer.Argument(metavar="BASE", help="The model before: a hub name, a folder or file.py:function.")
]
Tuned = Annotated[
    str,
    typer.Argument(
        metavar="TUNED", help="The model after: as BASE, a PEFT adapter's folder or a .safetensors file."
    ),
]
Old = Annotated[
    str | None,
    typer.Option(metavar="DATA", help="Old inputs. Default: stand-ins, such as text that BASE writes."),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the result.")]
BaseWeights = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Load this safetensors file into BASE.")
]
MaxLength = Annotated[
    int | None, typer.Option(min=2, help="Cut texts to this many tokens. Default: the model's limit.")
]
Likelihood = Annotated[str | None, typer.Option(metavar="NAME", help="Where it cannot be inferred.")]
Seed = Annotated[int, typer.Option(min=0, help="Fixes the samples and any text that is written.")]
