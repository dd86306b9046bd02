"""One update of a model folder, from its options to the committed version."""

from dataclasses import asdict
from pathlib import Path

import torch

from layerkeep.apps.classifier.folder.manifest import ModelFolder, Origin, Provenance, Version
from layerkeep.apps.classifier.folder.writer import writing
from layerkeep.apps.classifier.learning.adoption import adopt
from layerkeep.apps.classifier.learning.correcting import correct
from layerkeep.apps.classifier.learning.learner import Learner
from layerkeep.apps.classifier.learning.options import StartOptions, UpdateOptions, portable_name, source_of
from layerkeep.apps.classifier.learning.reading import ProgressCallback
from layerkeep.apps.classifier.learning.teaching import Update, learn
from layerkeep.apps.classifier.learning.user_data import DataReader
from layerkeep.apps.classifier.network.named import NamedClassifier
from layerkeep.apps.classifier.network.starting import open_classifier
from layerkeep.data.encoders import TextEncoder
from layerkeep.data.examples import Examples
from layerkeep.data.readers.labels import class_name
from layerkeep.data.readers.sources import explained
from layerkeep.data.readers.text_files import lines_of
from layerkeep.system.devices import choose_device, repeatable
from layerkeep.system.errors import LayerkeepError


def learn_into(
    path: Path,
    data: str,
    reader: DataReader,
    start: StartOptions,
    options: UpdateOptions,
    progress: ProgressCallback,
) -> list[Version]:
    """Returns the versions added: the user's own classifier where it is adopted, and then the update.

    An update that meets objections is saved so that it can be checked, but does not become current.
    """
    choose_device(options.device)
    with writing(path) as writer:
        chosen, added = asdict(options), []
        if folder := writer.existing:
            origin = folder.manifest.origin
            start.require_same(origin, path)
            examples = reader.for_model(folder.manifest).training(data)
            learner = Learner.load(folder)
        else:
            source = _required_model(start, path)
            examples = reader.training(data)
            calibration = reader.training(start.calibration) if start.calibration else None
            with repeatable(options.seed % 2**63, torch.device("cpu")):
                learner = Learner(_first_model(source, start, examples))
            origin = _origin(source, start, learner.model)
            if calibration is not None and origin.calibration:
                summary = adopt(Update(learner, calibration, options, progress))
                adopted = Provenance(
                    action="adopt",
                    data=origin.calibration,
                    settings=chosen,
                    account=summary,
                    layout=reader.given,
                )
                added.append(writer.add(adopted, learner.save))
        summary = learn(Update(learner, examples, options, progress))
        is_held = bool(summary.objections) and not options.force
        if is_held and not (folder or added):
            raise LayerkeepError(f"{' '.join(summary.objections)} To learn it as it is, add --force.")
        update = Provenance(
            action="learn", data=portable_name(data), settings=chosen, account=summary, layout=reader.given
        )
        added.append(writer.add(update, learner.save))
        writer.commit(origin, (is_held and added[-1].parent) or added[-1].number)
    return added


def correct_in(
    path: Path, data: str, reader: DataReader, options: UpdateOptions, progress: ProgressCallback
) -> Version:
    """Adds the version in which the samples of `data` have the labels that they have there."""
    if options.epochs or options.budget or options.replay is not None:
        raise LayerkeepError("--correct trains nothing. Leave out --epochs, --budget and --replay.")
    ModelFolder(path)  # a writer would make a missing folder
    with writing(path) as writer:
        folder = ModelFolder(path)
        examples = reader.for_model(folder.manifest).training(data)
        learner = Learner.load(folder)
        summary = correct(Update(learner, examples, options, progress))
        change = Provenance(
            action="correct",
            data=portable_name(data),
            settings=asdict(options),
            account=summary,
            layout=reader.given,
        )
        version = writer.add(change, learner.save)
        writer.commit(folder.manifest.origin, version.number)
    return version


def _required_model(start: StartOptions, path: Path) -> str:
    if not start.model:
        raise LayerkeepError(
            f"{path} holds no model yet. Name the one to start from, as in --model timm/resnet18.a1_in1k "
            "for images or --model sentence-transformers/all-MiniLM-L6-v2 for text."
        )
    if start.classes and not start.calibration:
        raise LayerkeepError(
            "--classes names the classes of your own classifier, and keeping them takes a little of "
            "their data. Give it with --calibration, or leave --classes out."
        )
    return start.model


def _first_model(source: str, start: StartOptions, examples: Examples) -> NamedClassifier:
    if examples.kind != "image" and examples.kind != "text":
        raise LayerkeepError("The data holds plain numbers, and `learn` takes images or text. Give either.")
    return open_classifier(
        source,
        examples.kind,
        keep_classes=bool(start.calibration),
        weights=start.weights,
        classes=_listed_classes(start.classes) if start.classes else None,
        image_size=start.image_size,
        max_length=start.max_length,
    )


def _listed_classes(file: Path) -> list[str]:
    with explained(file):
        return [class_name(line) for line in lines_of(file) if line.strip()]


def _origin(source: str, start: StartOptions, model: NamedClassifier) -> Origin:
    encoder = model.encoder
    return Origin(
        model=source_of(source),
        weights=source_of(start.weights) if start.weights else None,
        classes=source_of(start.classes) if start.classes else None,
        calibration=portable_name(start.calibration) if start.calibration else None,
        image_size=start.image_size if isinstance(encoder, TextEncoder) else encoder.size,
        max_length=encoder.max_length if isinstance(encoder, TextEncoder) else start.max_length,
    )
