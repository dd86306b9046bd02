"""The list of commands. Each lives in the file of its name, and imports the library only when it runs."""

from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer
from typer.core import TyperCommand

from layerkeep.cli.audit import audit
from layerkeep.cli.classes import PairedOptions, classes
from layerkeep.cli.compare import compare
from layerkeep.cli.demo import demo
from layerkeep.cli.evaluate import evaluate
from layerkeep.cli.export import export
from layerkeep.cli.history import history
from layerkeep.cli.learn import learn
from layerkeep.cli.list_options import ListAfterOption
from layerkeep.cli.merge import merge
from layerkeep.cli.predict import predict
from layerkeep.cli.profile import profile
from layerkeep.cli.protect import OptionsFirst, protect
from layerkeep.cli.repair import repair
from layerkeep.cli.report import report
from layerkeep.cli.rollback import rollback
from layerkeep.cli.run import run
from layerkeep.cli.sweep import sweep

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_COMMANDS: tuple[Callable[..., None], ...] = (
    *(demo, learn, classes, evaluate, compare, predict, history, rollback, export),
    *(profile, run, sweep, report, protect, audit, repair, merge),
)
_PARSERS: dict[str, type[TyperCommand]] = {
    "audit": ListAfterOption,
    "classes": PairedOptions,
    "merge": ListAfterOption,
    "protect": OptionsFirst,
}
for command in _COMMANDS:
    app.command(cls=_PARSERS.get(command.__name__))(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"layerkeep {metadata.version('layerkeep')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Teach a trained PyTorch model new things while it keeps what it knew."""
