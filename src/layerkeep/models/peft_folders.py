"""A PEFT adapter's folder, put on its base."""

import json
import warnings
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn

from layerkeep.adapters.merging import keeps_the_base
from layerkeep.adapters.names import PREFIX, is_lora, plain_name
from layerkeep.kinds import kind_of
from layerkeep.models import loading
from layerkeep.system.computed import make_real, same_values
from layerkeep.system.errors import LayerkeepError, warn
from layerkeep.system.extras import library
from layerkeep.system.model_copies import sharing_copy
from layerkeep.system.user_text import listing

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def is_adapter(source: str) -> bool:
    return (Path(source) / CONFIG).is_file()


def task_of(folder: str) -> str | None:
    """PEFT's name for it, such as "CAUSAL_LM"."""
    return _config(folder).get("task_type")


def architecture_of(folder: str) -> str | None:
    """The class that it was trained on, which PEFT notes for an adapter without a task."""
    return dict(_config(folder).get("auto_mapping") or {}).get("base_model_class")


def with_adapter(model: Any, base: str, folder: str, lacking: Set[str]) -> tuple[Any, bool]:
    """A PeftModel on the storage of `model`, which is `base`, and whether the folder holds embeddings.

    PEFT can store the frozen ones beside an adapter, as it must if their tokens were changed. `lacking` are
    the model's weights that the base does not hold.
    """
    if not (Path(folder) / WEIGHTS).is_file():
        raise LayerkeepError(
            f"{folder} holds no {WEIGHTS}, and layerkeep opens no pickle. If you trust the adapter, load it "
            "with PEFT and call save_pretrained, which writes safetensors."
        )
    trained_on = _config(folder).get("base_model_name_or_path") or base
    if not (Path(base).exists() or ".py:" in base) and Path(trained_on).name != Path(base).name:
        warn(f"{folder} says that it was trained on {trained_on}, and the base is {base}.")
    peft = library("peft", "hf")
    failure = f"The models do not belong together: the adapter {folder} does not fit {base}"
    with loading.explained_error(failure, "Give the model that it was trained on as the base."):
        with safe_open(Path(folder) / WEIGHTS, "pt") as stored:
            shapes = {key: stored.get_slice(key).get_shape() for key in stored.keys()}  # noqa: SIM118
        if lost := lacking - set(map(plain_name, shapes)):
            raise LayerkeepError(
                f"Neither {base} nor {folder} holds {listing(sorted(lost))}, which training drew at random. "
                "Save the trained model whole after merge_and_unload(), or train with those layers in "
                "modules_to_save."
            )
        own = sharing_copy(model)
        with _written_apart(own, folder, shapes.keys()), _left_in_its_places(own), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # what they would say is checked below
            _resize(own, shapes)
            tuned = peft.PeftModel.from_pretrained(own, folder, torch_device="cpu")
        placed = peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
        # PEFT passes over factors that have no layer, and leaves fresh the layers that have no factors.
        if odd := [key for key in shapes.keys() ^ placed.keys() if is_lora(key)]:
            raise ValueError(f"only one of them has {min(odd).removeprefix(PREFIX)}")
    return tuned, bool(shapes.keys() - placed.keys())


def _config(folder: str) -> dict[str, Any]:
    with loading.explained_error(f"Could not read {Path(folder) / CONFIG}", "Restore it from a copy."):
        return dict(json.loads((Path(folder) / CONFIG).read_text(encoding="utf-8")))


@contextmanager
def _written_apart(model: nn.Module, folder: str, stored: Set[str]) -> Iterator[None]:
    """PEFT writes in place. What it may write to gets its own storage, and keeps that only if it changes."""
    config = _config(folder)
    is_gentle = all(keeps_the_base(config.get(key, True)) for key in ("init_lora_weights", "init_weights"))
    # By their ends, since Transformers renames the paths in older files.
    ends = {tuple(plain_name(key).split(".")[-2:]) for key in stored}

    def exposed() -> Iterable[Tensor]:
        tensors = *model.named_parameters(remove_duplicate=False), *model.named_buffers()
        return {own for name, own in tensors if not is_gentle or tuple(name.split(".")[-2:]) in ends}

    make_real(model, exposed())
    shared = [(own, own.data) for own in exposed() if type(own) in (Tensor, nn.Parameter)]
    for own, content in shared:
        own.data = content.clone()
    yield
    for own, content in shared:
        if own.dtype == content.dtype and same_values(content, own.data):
            own.data = content


@contextmanager
def _left_in_its_places(model: nn.Module) -> Iterator[None]:
    """PEFT would lay out a model anew whose device map names the CPU or the disk."""
    places = {key: vars(model).pop(key) for key in vars(model).keys() & {"hf_device_map"}}
    yield
    vars(model).update(places)


def _resize(model: Any, shapes: dict[str, list[int]]) -> None:
    """An adapter's folder holds a vocabulary or a head whole, if training changed its size."""
    for key, shape in shapes.items():
        path = plain_name(key).removesuffix(".weight")
        layer = dict(model.named_modules()).get(path)
        if not isinstance(layer, nn.Linear | nn.Embedding) or len(layer.weight) == shape[0]:
            continue
        if isinstance(layer, nn.Embedding) or kind_of(model).writes_text:
            with loading.quiet_transformers():
                model.resize_token_embeddings(shape[0], mean_resizing=False)
        else:
            head = nn.Linear(layer.in_features, shape[0], layer.bias is not None)
            model.set_submodule(path, head.to(layer.weight))
