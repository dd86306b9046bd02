"""A version of a model folder as files that need no layerkeep."""

from pathlib import Path

from layerkeep.apps.classifier.export.onnx_graph import export_onnx
from layerkeep.apps.classifier.export.weights import export_classifier
from layerkeep.apps.classifier.folder.manifest import SHARED, VERSIONS, ModelFolder
from layerkeep.apps.classifier.folder.stored import load_classifier
from layerkeep.system.errors import LayerkeepError


def export_version(path: Path, out: Path, number: int | None, *, onnx: bool) -> tuple[int, list[str]]:
    """Returns the version, and the names of what `out` now holds."""
    folder = ModelFolder(path)
    if any(out.resolve().is_relative_to((path / part).resolve()) for part in (VERSIONS, SHARED)):
        raise LayerkeepError(f"{out} lies among the versions of {path}. Export to another place.")
    model = load_classifier(folder.network(number))
    (export_onnx if onnx else export_classifier)(model, out)
    return folder.version(number).number, sorted(entry.name for entry in out.iterdir())
