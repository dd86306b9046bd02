"""The options with which `audit`, `repair` and `merge` load a model that is too large for one device."""

from typing import Annotated

import typer

In4Bits = Annotated[
    bool, typer.Option("--load-in-4bit", help="Quantise an adapter's base with bitsandbytes, as QLoRA does.")
]
DeviceMap = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Spread the model out, and offload the rest: auto, sequential, ..."),
]
MaxMemory = Annotated[
    str | None, typer.Option(metavar="LIMITS", help="For the weights under a device map: 0=10GiB,cpu=30GiB.")
]
