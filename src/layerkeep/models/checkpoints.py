"""A base and its tunings, as `audit`, `repair` and `merge` name them: loaded, and with their preprocessing.

They take what `sources` does. A tuning may also be a PEFT adapter's folder, or weights for the base.
"""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from layerkeep.apps.classifier.folder.manifest import MANIFEST, ModelFolder
from layerkeep.apps.classifier.folder.stored import load_classifier
from layerkeep.data.examples import Examples
from layerkeep.kinds import stored_kind
from layerkeep.kinds.classifier import Classifier
from layerkeep.kinds.kind import Kind
from layerkeep.models import loading, peft_folders, sources
from layerkeep.models.preprocessing import open_processor, open_tokenizer
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.extras import library

_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")
_PROCESSOR_FILES = ("tokenizer_config.json", "tokenizer.json", "preprocessor_config.json")


@dataclass(frozen=True)
class Checkpoint:
    model: Any
    library: Literal["transformers", "timm", "layerkeep", "torch"]
    source: str
    """Where its configuration is. For an adapter or a file of weights, that is the base."""
    processor: Any = None
    """A Transformers model's tokenizer or image processor."""
    stored_dtype: torch.dtype | None = None
    adapter_has_embeddings: bool = False
    lacking: frozenset[str] = frozenset()
    """The weights that its files do not hold, which are random."""


def kind_of_tuning(base: str, tuned: str) -> Kind:
    """From the configurations alone, so that the data can be read before the weights."""
    for source in (base, tuned):
        _refuse_pickle(source)
    if peft_folders.is_adapter(base):
        raise LayerkeepError(f"{base} is an adapter. Give the whole model that it was trained on first.")
    source = base if _needs_base(tuned) else tuned
    libraries = [_library_of(each) for each in (base, source)]
    if len(set(libraries) - {"torch"}) > 1:
        raise LayerkeepError(
            f"The models do not belong together: {base} is from {libraries[0]}, and {tuned} from "
            f"{libraries[1]}. Give the model that it was fine-tuned from as the base."
        )
    task = peft_folders.task_of(tuned) if peft_folders.is_adapter(tuned) else "the stored one"
    if libraries[1] != "transformers" or task == "SEQ_CLS":
        return Classifier(None)
    kind = stored_kind(_config(source)) or Classifier(None)
    if kind.auto_class("text") is not None:
        return kind
    if task is None:  # the base was only an encoder for it
        return Classifier(None)
    raise LayerkeepError(
        f"{tuned} is a {kind.name}, which the commands do not load. Load it in Python, and call layerkeep's "
        "function of the same name."
    )


def open_checkpoints(
    base: str,
    tunings: list[str],
    kind: Kind,
    data: object,
    device: torch.device,
    weights: Path | None = None,
    needs_head: bool = True,
) -> tuple[Checkpoint, list[Checkpoint]]:
    """`data` tells whether a classifier takes texts or images. `weights` replace the base's own.

    Old data is for the base's tokenizer, since the base cannot read tokens that were added later.
    """
    examples = data if isinstance(data, Examples) else None
    for source in tunings:
        _refuse_pickle(source)
    stored = base if _needs_base(tunings[0]) else tunings[0]
    stored_dtype = _config(stored).dtype if _library_of(stored) == "transformers" else None
    # A CPU is slow in float16, and overflows in it.
    dtype = torch.float32 if stored_dtype == torch.float16 and device.type == "cpu" else stored_dtype

    def opened(source: str, weights: Path | None = None, head: str = "own") -> Checkpoint:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            found = _open(source, kind, examples, weights, dtype, head)
        return replace(found, stored_dtype=stored_dtype)

    def tuning(source: str) -> Checkpoint:
        if not peft_folders.is_adapter(source):
            return opened(base, Path(source)) if _needs_base(source) else opened(source)
        found = opened(base, weights, "own" if needs_head else "new")
        processor = _processor(source, examples) if found.library == "transformers" else None
        model, has_embeddings = peft_folders.with_adapter(found.model, base, source, found.lacking)
        return replace(found, model=model, processor=processor, adapter_has_embeddings=has_embeddings)

    first = opened(base, weights, "own" if needs_head else "optional")
    others = [_with_processor(tuning(source), first, source, examples) for source in tunings]
    for checkpoint in (first, *others):
        checkpoint.model.to(device).eval()
    return (first if first.processor is not None else replace(first, processor=others[0].processor)), others


def require_one_vocabulary(tunings: list[Checkpoint]) -> None:
    if any(_vocabulary(tuning) != _vocabulary(tunings[0]) for tuning in tunings[1:]):
        raise LayerkeepError(
            "The models do not belong together: the tunings added different tokens. Give tunings with one "
            "vocabulary."
        )


def _vocabulary(checkpoint: Checkpoint) -> dict[str, int]:
    return dict(getattr(checkpoint.processor, "get_vocab", dict)())


def _has_processor(source: str) -> bool:
    return not Path(source).is_dir() or any((Path(source) / name).exists() for name in _PROCESSOR_FILES)


def _needs_base(source: str) -> bool:
    return source.endswith(".safetensors") or peft_folders.is_adapter(source)


def _refuse_pickle(source: str) -> None:
    path = Path(source)
    files = [file.suffix for file in path.iterdir()] if path.is_dir() else [path.suffix]
    if set(files) & set(_PICKLES) and ".safetensors" not in files:
        raise LayerkeepError(
            f"{source} holds its weights as a pickle, which can run code, and layerkeep opens none. If you "
            "trust it, load it once in its own library and save it as safetensors."
        )


def _library_of(source: str) -> str:
    if source in sources.BUILT_IN or ".py:" in source:
        return "torch"
    if (Path(source) / MANIFEST).exists():
        return "layerkeep"
    if not Path(source).is_dir() and source.count("/") != 1:
        raise LayerkeepError(
            f"There is no model {source!r}. Give a folder, a hub name such as EleutherAI/pythia-70m, or "
            "file.py:function."
        )
    with _explained(source):
        return "timm" if loading.timm_name(source, "any") else "transformers"


def _explained(source: str) -> Any:
    return loading.explained_error(f"Could not load the model {source!r}", "Check the name and the files.")


def _config(source: str) -> Any:
    with _explained(source):
        return loading.load_config(source)


def _open(
    source: str, kind: Kind, examples: Examples | None, weights: Path | None, dtype: Any, head: str
) -> Checkpoint:
    """`head` is "own", "optional" for a base that may be a bare encoder, or "new" to give that one a head."""
    origin = _library_of(source)
    if origin == "transformers":
        with _explained(source):
            return _from_transformers(source, kind, examples, weights, dtype, head)
    if examples is None:
        raise LayerkeepError(f"The models do not belong together: only {source} is not a {kind.name}.")
    if origin == "torch":
        return Checkpoint(sources.open_model(source, examples, weights=weights).model, "torch", source)
    if origin == "layerkeep":
        found = Checkpoint(load_classifier(ModelFolder(Path(source)).network()), "layerkeep", source)
        found.model.require_kind(examples.kind)
    else:
        with _explained(source):
            name = loading.timm_name(source, examples.kind) or source
            found = Checkpoint(loading.load_timm(name, pretrained=True), "timm", source)
    if weights:
        sources.load_weights(found.model, weights)
    return found


def _from_transformers(
    source: str, kind: Kind, examples: Examples | None, weights: Path | None, dtype: Any, head: str
) -> Checkpoint:
    transformers, config = library("transformers", "hf"), loading.load_config(source)
    auto = getattr(transformers, kind.auto_class(examples.kind if examples else "text") or "")
    has_head = type(stored_kind(config)) is type(kind)
    if not has_head and head == "own":
        raise LayerkeepError(
            f"{source} is not a {kind.name}, so it has no such predictions to drift from. Give two "
            "checkpoints that were both trained with their head."
        )
    if not has_head and head == "optional":
        auto = transformers.AutoModel
    lacking = set()

    def may_lack(model: Any, name: str) -> bool:
        lacking.add(name)
        return not has_head and loading.outside_body(model, name)

    model = loading.load_transformers(auto, source, config, weights, may_lack, dtype=dtype)
    return Checkpoint(model, "transformers", source, _processor(source, examples), lacking=frozenset(lacking))


def _processor(source: str, examples: Examples | None) -> Any:
    if not _has_processor(source) or (examples and examples.kind == "array"):
        return None
    with _explained(source):
        return open_processor(source) if examples and examples.kind == "image" else open_tokenizer(source)


def _with_processor(
    tuned: Checkpoint, base: Checkpoint, source: str, examples: Examples | None
) -> Checkpoint:
    """A trainer's checkpoint often lacks its own."""
    if tuned.library != "transformers" or (examples and examples.kind == "array"):
        return tuned
    if tuned.processor is None and base.processor is None:
        raise LayerkeepError(
            f"Neither {base.source} nor {source} holds a tokenizer or an image processor. Add it with its "
            "save_pretrained(FOLDER)."
        )
    if tuned.processor is None:
        return replace(tuned, processor=copy.deepcopy(base.processor))
    if not _vocabulary(base).items() <= _vocabulary(tuned).items():
        raise LayerkeepError(
            f"The models do not belong together: {base.source} and {source} number their tokens differently. "
            "Give the model that it was fine-tuned from as the base."
        )
    return tuned
