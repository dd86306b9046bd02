"""From a recipe to its data, task stream, model and method."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from layerkeep.apps.research.datasets.local_sets import LOCAL_NAMES, load_local
from layerkeep.apps.research.datasets.own_sets import load_own
from layerkeep.apps.research.datasets.streams import TaskStream, build_stream
from layerkeep.apps.research.methods import baselines
from layerkeep.apps.research.methods.class_gaussians import ClassGaussians
from layerkeep.apps.research.methods.slca import Slca
from layerkeep.apps.research.methods.tuna import Tuna
from layerkeep.apps.research.runs import limits
from layerkeep.apps.research.runs import recipe as tables
from layerkeep.apps.research.runs.arguments import schedule_of
from layerkeep.apps.research.runs.recipe import Recipe
from layerkeep.data.datasets.catalog import load_dataset
from layerkeep.data.datasets.dataset import Dataset
from layerkeep.data.encoders import ImageEncoder, TextEncoder
from layerkeep.models.backbones import Backbone, open_backbone, reset_final_norm
from layerkeep.models.classifier import Classifier
from layerkeep.models.features import has_earlier_stage
from layerkeep.models.networks import medium_cnn, mlp, resnet, small_cnn
from layerkeep.system.devices import derive_seed, repeatable
from layerkeep.system.distributed import Ranks
from layerkeep.training.loop import Engine

_BASELINES = {
    "finetune": baselines.FineTuning,
    "frozen": baselines.FrozenBackbone,
    "joint": baselines.JointTraining,
    "nearest-mean": baselines.NearestMean,
}
_SIZE_FOR_SMALL_NETWORKS = 32
_BATCH_SIZE_WITHOUT_TRAINING = 64
_MOST_WORKERS = 8
_NOT_FOR_STREAMS = {"name", "stream", "image_size", "max_length", "augment", "input_column", "label_column"}


def assemble(
    recipe: Recipe, data_dir: str | os.PathLike[str] | None, engine: Engine
) -> tuple[baselines.FineTuning, Dataset, str | None]:
    """The method, which holds the model and the task stream; the data set; and any backbone's checksum."""
    limits.check_sizes(recipe)
    data = recipe.data
    dataset = _dataset(data, data_dir)
    is_text = dataset.train.kind == "text"
    recipe.check_kind(is_text)
    if dataset.holds_pixels and recipe.encodes_inputs:
        dataset = dataset.as_images()
    # Built on the CPU, so that every device starts from the same weights.
    cpu = torch.device("cpu")
    with repeatable(derive_seed(recipe.seed, "backbone"), cpu):
        backbone = _backbone(recipe, is_text)
    checksum = backbone.checksum() if backbone else None
    encoder: ImageEncoder | TextEncoder = (
        backbone.encoder if backbone else ImageEncoder(data.image_size or _SIZE_FOR_SMALL_NETWORKS)
    )
    if isinstance(encoder, ImageEncoder):
        encoder = replace(encoder, augment=tuple(data.augment))
    stream = build_stream(
        dataset,
        kind=data.stream,
        seed=derive_seed(recipe.seed, "data"),
        encode=encoder,
        **data.model_dump(exclude=_NOT_FOR_STREAMS),
    )
    if not backbone:
        limits.check_weights(lambda: _small_network(recipe, dataset, stream))
    with repeatable(derive_seed(recipe.seed, "weights"), cpu):
        if backbone:
            model = Classifier(backbone.network, backbone.features, stream.head_sizes)
        else:
            model = _small_network(recipe, dataset, stream)
        method = _method(recipe, model, stream, engine, backbone)
    model.to(engine.device)
    return method, dataset, checksum


def _dataset(data: tables.Data, data_dir: str | os.PathLike[str] | None) -> Dataset:
    if isinstance(data.name, list) or data.is_own:
        sources = data.name if isinstance(data.name, list) else [data.name]
        return load_own(sources, data.input_column, data.label_column)
    return load_local(data.name, data_dir) if data.name in LOCAL_NAMES else load_dataset(data.name, data_dir)


def _backbone(recipe: Recipe, is_text: bool) -> Backbone | None:
    data, model = recipe.data, recipe.model
    if not isinstance(model, tables.Pretrained):
        return None
    backbone = open_backbone(
        os.path.expanduser(model.source),  # noqa: PTH111 (a Path would respell a Hub name on Windows)
        "text" if is_text else "image",
        weights=Path(model.weights).expanduser() if model.weights else None,
        image_size=data.image_size,
        max_length=data.max_length,
    )
    if model.reset_final_norm:
        reset_final_norm(backbone.network)
    return backbone


def _small_network(recipe: Recipe, dataset: Dataset, stream: TaskStream) -> Classifier:
    size = recipe.data.image_size or _SIZE_FOR_SMALL_NETWORKS
    shape = dataset.input_shape if dataset.holds_pixels else (3, size, size)
    if isinstance(recipe.model, tables.Mlp):
        return mlp(shape, stream.head_sizes, recipe.model.hidden)
    if isinstance(recipe.model, tables.ResNet):
        return resnet(recipe.model.name, shape[0], stream.head_sizes, recipe.model.width)
    return (small_cnn if recipe.model.name == "small-cnn" else medium_cnn)(shape, stream.head_sizes)


def _method(
    recipe: Recipe, model: Classifier, stream: TaskStream, engine: Engine, backbone: Backbone | None
) -> baselines.FineTuning:
    table = recipe.method
    if table.name == "learn":
        earlier_stage = backbone is not None and has_earlier_stage(backbone.network, backbone.encoder)
        return ClassGaussians(model, stream, engine, earlier_stage)
    settings = table.model_dump(exclude={"name", "schedule"})
    if isinstance(table, tables.SlcaTable | tables.TunaTable):
        kind = Slca if isinstance(table, tables.SlcaTable) else Tuna
        return kind(model, stream, engine, schedule_of(table.schedule), **settings)
    if isinstance(table, tables.ReplayTable):
        return baselines.Replay(model, stream, engine, **settings)
    return _BASELINES[table.name](model, stream, engine)


def build_engine(recipe: Recipe, device: torch.device, workers: int | None) -> Engine:
    ranks, training = Ranks.current(), recipe.training
    if workers is None:
        # On a CPU, workers would only take cores from the training.
        spare = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1
        workers = max(0, min(_MOST_WORKERS, spare)) if device.type == "cuda" and recipe.encodes_inputs else 0
    if training is None:
        return Engine(device, _BATCH_SIZE_WITHOUT_TRAINING, workers=workers, ranks=ranks)
    return Engine(device, training.batch_size, getattr(torch, training.precision), workers, ranks)
