"""`layerkeep protect`"""

from pathlib import Path
from typing import Annotated

import typer
from typer.core import TyperCommand

from layerkeep.cli.notices import print_note
from layerkeep.integrations.command.launching import run_protected
from layerkeep.system.checks import checked_number
from layerkeep.system.child_process import exit_like


class OptionsFirst(TyperCommand):
    """Whatever follows the command's name is the command's, also without `--`."""

    allow_interspersed_args = False


def protect(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The command that trains.")],
    keep: Annotated[
        Path | None,
        typer.Option(metavar="FILE", exists=True, help="Prompts or texts of your own to protect as well."),
    ] = None,
    budget: Annotated[float | None, typer.Option(metavar="NATS", help="The drift that you accept.")] = None,
    everywhere: Annotated[
        bool | None, typer.Option(help="Whether the style of the new answers is wanted on all inputs.")
    ] = None,
) -> None:
    """Run a training command unchanged, and protect every Hugging Face Trainer in it."""
    if budget is not None:
        checked_number("--budget", budget, positive=True)
    if keep is not None:
        from layerkeep.data.readers.language_rows import read_language_rows

        read_language_rows(str(keep), needs_answers=False)
    # The command may change its directory.
    options = {"keep": keep and str(keep.absolute()), "budget": budget, "everywhere": everywhere}
    status, fault = run_protected(command, {name: each for name, each in options.items() if each is not None})
    if status < 0:
        print_note(f"The command was ended by signal {-status}.")
    elif fault:
        print_note(f"Error: {fault}", "red")
    exit_like(status or (2 if fault else 0))
