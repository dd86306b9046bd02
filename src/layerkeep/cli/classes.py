"""`layerkeep classes`"""

from functools import partial
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from layerkeep.cli.notices import only_results_on_stdout, print_warning
from layerkeep.cli.options import Folder, JsonFlag
from layerkeep.cli.output import print_json, print_line, print_table

_pair = partial(typer.Option, parser=tuple)


class PairedOptions(TyperCommand):
    """Typer has no annotation for an option that takes two values and may be repeated."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        for parameter in self.params:
            if parameter.name in ("rename", "merge"):
                parameter.nargs = 2


def classes(
    folder: Folder,
    rename: Annotated[list[str] | None, _pair(metavar="OLD NEW", help="Give a class a new name.")] = None,
    merge: Annotated[list[str] | None, _pair(metavar="FROM INTO", help="Join a class to another.")] = None,
    remove: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Forget a class.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the classes of the model in DIR, or change them as its next version. Options may be repeated."""
    from layerkeep.apps.classifier.folder.manifest import ModelFolder
    from layerkeep.apps.classifier.learning.class_changes import ClassChanges, change_classes, class_sizes

    with only_results_on_stdout():
        renames, merges = ([(pair[0], pair[1]) for pair in pairs or ()] for pairs in (rename, merge))
        changes = ClassChanges(renames, merges, remove or [])
        added = change_classes(folder, changes) if renames or merges or remove else None
        stored = ModelFolder(folder)
        version = added or stored.version()
        sizes, taught = class_sizes(stored, version), stored.manifest.first_taught(version)
    renamed, warnings = (added.account.renamed, added.account.warnings) if added else ({}, [])
    if as_json:
        listed = {name: {"samples": count, "version": taught[name]} for name, count in sizes.items()}
        print_json({"version": version.number, "classes": listed, "renamed": renamed, "warnings": warnings})
    elif added:
        print_line(f"Version {version.number} of {folder} has {len(sizes)} classes.")
        for old, new in renamed.items():
            print_line(f"  {old} is now {new}" if new else f"  {old} is removed")
    else:
        rows = ((name, taught[name], count) for name, count in sizes.items())
        print_table(("class", "taught by version", "samples"), rows, names=["class"])
    for warning in warnings:
        print_warning(warning)
