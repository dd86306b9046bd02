"""`layerkeep history`"""

from rich.filesize import decimal

from layerkeep.cli.options import Folder, JsonFlag
from layerkeep.cli.output import nats, percent, print_json, print_line, print_table


def history(folder: Folder, as_json: JsonFlag = False) -> None:
    """List the versions of the model in DIR."""
    from layerkeep.apps.classifier.folder.manifest import ModelFolder

    stored = ModelFolder(folder)
    manifest = stored.manifest
    sized = [(version, stored.size(version)) for version in manifest.versions]
    if as_json:
        versions = [
            {"version": version.number}
            | version.model_dump(mode="json", exclude={"number", "account", "sha256", "shared"})
            | version.account.model_dump()
            | {"bytes": size}
            for version, size in sized
        ]
        print_json({"model": manifest.origin.model.name, "current": manifest.current, "versions": versions})
        return
    rows = (
        (
            f"{'* ' * (version.number == manifest.current)}{version.number}",
            version.parent,
            f"{version.created.astimezone():%Y-%m-%d}",
            version.data + {"adopt": " (calibration)", "correct": " (corrections)"}.get(version.action, ""),
            len(version.account.new_classes),
            percent(version.account.validation_accuracy),
            nats(version.account.drift),
            decimal(size) if size else "deleted",
        )
        for version, size in sized
    )
    headings = ("version", "from", "date", "data", "new\nclasses", "validation\n(%)", "drift", "size")
    print_table(headings, rows, names=["data"])
    if keeping := [str(version.number) for version, size in sized if size and version.account.kept_samples]:
        print_line(f"Versions that store samples for replay: {', '.join(keeping)}.")
    for version in manifest.versions:
        for warning in version.account.warnings:
            print_line(f"Version {version.number} warned: {warning}")
    print_line(f"Started from {manifest.origin.model.name}. Version {manifest.current} (*) is in use.")
