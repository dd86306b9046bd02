"""A version of a model folder as files that need no layerkeep."""

from pathlib import Path

from layerkeep.apps.classifier.export.onnx_graph import export_onnx
from layerkeep.apps.classifier.export.weights import export_classifier
from layerkeep.apps.classifier.folder.manifest import SHARED, VERSIONS, ModelFolder
from layerkeep.apps.classifier.folder.stored import load_classifier
from layerkeep.apps.classifier.heads.fitting import cross_validate, fitted_head
from layerkeep.apps.classifier.heads.statistics import Statistics
from layerkeep.apps.classifier.learning.knowledge_files import load_knowledge
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.system.errors import LayerkeepError, warn


def export_version(
    path: Path, out: Path, number: int | None, *, onnx: bool, exact: bool
) -> tuple[int, list[str]]:
    """Returns the version, and the names of what `out` now holds."""
    folder = ModelFolder(path)
    if any(out.resolve().is_relative_to((path / part).resolve()) for part in (VERSIONS, SHARED)):
        raise LayerkeepError(f"{out} lies among the versions of {path}. Export to another place.")
    model = load_classifier(folder.network(number))
    is_linear = model.head.is_linear and not model.earlier_stage
    # Programs that load a plain export count on a linear head. Several labels a sample cannot have one.
    if not (exact or onnx or is_linear) and model.head.members is None:
        knowledge, _ = load_knowledge(folder.verified(folder.version(number)), model.classes)
        model = linear_classifier(model, knowledge.statistics)
        warn(
            "This export has a linear head in place of the version's own, so its answers differ and are "
            "usually less accurate. For the version's own answers, export with --onnx or --exact."
        )
    (export_onnx if onnx else export_classifier)(model, out)
    return folder.version(number).number, sorted(entry.name for entry in out.iterdir())


def linear_classifier(model: NamedClassifier, statistics: Statistics) -> NamedClassifier:
    """The classes by one linear layer on the backbone's output, which other libraries can hold."""
    statistics, plain = statistics.of_last_block(), NamedClassifier(model.backbone, model.encoder)
    plain.set_head(model.classes, fitted_head(statistics, cross_validate(statistics), linear=True))
    return plain.eval()
