"""A base and its tunings, as `audit`, `repair` and `merge` name them: loaded, and with their preprocessing.

They take what `sources` does. A tuning may also be a PEFT adapter's folder, or weights for the base.
"""

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from layerkeep.apps.classifier.folder.manifest import MANIFEST, ModelFolder
from layerkeep.apps.classifier.folder.stored import load_classifier
from layerkeep.data.examples import Examples
from layerkeep.kinds import adapted_kind, stored_kind
from layerkeep.kinds.classifier import Classifier
from layerkeep.kinds.embedding import Encoder, SentenceEmbedding
from layerkeep.kinds.kind import Kind
from layerkeep.models import loading, peft_folders, sentence_folders, sources
from layerkeep.models.in_files import files_of, leave_in_files
from layerkeep.models.placement import Placement
from layerkeep.models.preprocessing import open_processor, open_tokenizer, open_whole_processor
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.extras import library
from layerkeep.system.model_copies import sharing_copy

_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_OPENERS = {"tokenizer": open_tokenizer, "image processor": open_processor, "processor": open_whole_processor}


@dataclass(frozen=True)
class Checkpoint:
    model: Any
    library: Literal["transformers", "sentence-transformers", "timm", "layerkeep", "torch"]
    source: str
    """Where its configuration is. For an adapter or a file of weights, that is the base."""
    processor: Any = None
    """A Transformers model's tokenizer, image processor or processor."""
    kind: Kind = field(default_factory=lambda: Classifier(None))
    stored_dtype: torch.dtype | None = None
    adapter_has_embeddings: bool = False
    lacking: frozenset[str] = frozenset()
    """The weights that its files do not hold, which are random."""


class _Loading(NamedTuple):
    dtype: torch.dtype | None
    device: torch.device
    placement: Placement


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
    if libraries[1] != "transformers":
        return Classifier(None)
    config = _config(source)
    kind = _of_adapter(tuned, config) if peft_folders.is_adapter(tuned) else _of_whole(base, source, config)
    if not isinstance(kind, SentenceEmbedding) and kind.auto_class(kind.content or "text") is None:
        raise LayerkeepError(
            f"{tuned} is a {kind.name}, which the commands do not load. Load it in Python, and call "
            "layerkeep's function of the same name."
        )
    return kind


def _of_whole(base: str, tuned: str, config: Any) -> Kind:
    if kind := stored_kind(config):
        return kind
    architecture = (config.architectures or [""])[0]
    if not architecture.endswith("Model"):
        raise LayerkeepError(
            f"No kind of model knows the outputs of {tuned}, a {architecture or 'model without a class'}. "
            "Load it in Python, and call layerkeep's function of the same name with forward= and likelihood=."
        )
    with _explained(tuned):
        return (SentenceEmbedding if all(map(sentence_folders.is_one, (tuned, base))) else Encoder)(config)


def _of_adapter(folder: str, config: Any) -> Kind:
    """The base may have been only an encoder for it."""
    task, architecture = peft_folders.task_of(folder), peft_folders.architecture_of(folder)
    if kind := adapted_kind(config, task) or stored_kind(config, architecture):
        return kind
    return Encoder(config) if (architecture or "").endswith("Model") else Classifier(None)


def open_checkpoints(
    base: str,
    tunings: list[str],
    kind: Kind,
    data: object,
    device: torch.device,
    weights: Path | None = None,
    needs_head: bool = True,
    *,
    placement: Placement | None = None,
    in_files: bool = False,
) -> tuple[Checkpoint, list[Checkpoint]]:
    """`data` tells whether a classifier takes texts or images. `weights` replace the base's own.

    Old data is for the base's tokenizer, since the base cannot read tokens that were added later.
    Adapters share the base's weights. With `in_files`, the models that carry none hold no matrices.
    """
    examples = data if isinstance(data, Examples) else None
    placement, adapters = placement or Placement(), list(filter(peft_folders.is_adapter, tunings))
    for source in tunings:
        _refuse_pickle(source)
    _check_placement(placement, base, kind, has_only_adapters=adapters == tunings)
    stored = base if _needs_base(tunings[0]) else tunings[0]
    stored_dtype = _config(stored).dtype if _library_of(stored) == "transformers" else None
    # A CPU is slow in float16, and overflows in it.
    dtype = torch.float32 if stored_dtype == torch.float16 and device.type == "cpu" else stored_dtype

    def opened(source: str, weights: Path | None, head: str, is_held: bool) -> Checkpoint:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            found = _open(source, kind, examples, weights, head, _Loading(dtype, device, placement))
        model = found.model.eval()
        if placement.has_placed(model):
            model = sharing_copy(model)  # so that its copies know an offloaded weight for the same
        elif is_held or found.library in ("torch", "layerkeep"):
            model.to(device)
        else:
            leave_in_files(model, files_of(str(weights or source)), device)
        return replace(found, model=model, kind=kind, stored_dtype=stored_dtype)

    def tuning(source: str) -> Checkpoint:
        if source not in adapters:
            file = Path(source) if _needs_base(source) else None
            return opened(base if file else source, file, "own", is_held=not in_files)
        processor = _processor(source, kind, examples) if carrier.library == "transformers" else None
        model, has_embeddings = peft_folders.with_adapter(carrier.model, base, source, carrier.lacking)
        return replace(
            carrier, model=model.eval(), processor=processor, adapter_has_embeddings=has_embeddings
        )

    is_bare = not needs_head and _library_of(base) == "transformers" and not _has_head(kind, _config(base))
    is_carrier = bool(adapters) and not is_bare
    first = opened(base, weights, "own" if needs_head else "optional", is_held=is_carrier or not in_files)
    carrier = opened(base, weights, "new", is_held=True) if adapters and is_bare else first
    others = [_with_processor(tuning(source), first, source, examples) for source in tunings]
    return (first if first.processor is not None else replace(first, processor=others[0].processor)), others


def _check_placement(placement: Placement, base: str, kind: Kind, has_only_adapters: bool) -> None:
    if placement != Placement() and (
        _library_of(base) != "transformers" or isinstance(kind, SentenceEmbedding)
    ):
        raise LayerkeepError(
            f"--load-in-4bit, --device-map and --max-memory are for Transformers models, and {base} is not "
            "loaded as one. Leave them out."
        )
    if placement.in_4_bits and not has_only_adapters:
        raise LayerkeepError(
            "--load-in-4bit is for the base of adapters, since 4 bits would round away a whole model's "
            "update. Use --device-map in its place."
        )


def require_one_vocabulary(tunings: list[Checkpoint]) -> None:
    if any(_vocabulary(tuning) != _vocabulary(tunings[0]) for tuning in tunings[1:]):
        raise LayerkeepError(
            "The models do not belong together: the tunings added different tokens. Give tunings with one "
            "vocabulary."
        )


def _vocabulary(checkpoint: Checkpoint) -> dict[str, int]:
    holder = checkpoint.model if checkpoint.library == "sentence-transformers" else checkpoint.processor
    return dict(getattr(getattr(holder, "tokenizer", holder), "get_vocab", dict)())


def _has_any(source: str, files: tuple[str, ...]) -> bool:
    return not Path(source).is_dir() or any((Path(source) / name).exists() for name in files)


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
    source: str, kind: Kind, examples: Examples | None, weights: Path | None, head: str, how: _Loading
) -> Checkpoint:
    """`head` is "own", "optional" for a base that may be a bare encoder, or "new" to give that one a head."""
    origin = _library_of(source)
    if origin == "transformers":
        with _explained(source):
            if isinstance(kind, SentenceEmbedding):
                model = sentence_folders.load(source, how.dtype)
                if weights:
                    loading.load_weights(model.transformers_model, weights)
                return Checkpoint(model, "sentence-transformers", source)
            return _from_transformers(source, kind, examples, weights, head, how)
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
    source: str, kind: Kind, examples: Examples | None, weights: Path | None, head: str, how: _Loading
) -> Checkpoint:
    transformers, config = library("transformers", "hf"), loading.load_config(source)
    auto = getattr(transformers, kind.auto_class(_content(kind, examples)) or "")
    has_head = _has_head(kind, config)
    if not has_head and head == "own":
        raise LayerkeepError(
            f"{source} is not a {kind.name}, so it has no such predictions to drift from. Give two "
            "checkpoints that were both trained with their head."
        )
    if not has_head and head == "optional":
        auto = transformers.AutoModel
    lacking = set()

    def may_lack(model: Any, name: str) -> bool:
        if isinstance(kind, Encoder):  # whose pooler does not count
            return "pooler." in name
        lacking.add(name)
        return not has_head and loading.outside_body(model, name)

    options = how.placement.options(config, how.device, how.dtype)
    model = loading.load_transformers(auto, source, config, weights, may_lack, dtype=how.dtype, **options)
    processor = _processor(source, kind, examples)
    return Checkpoint(model, "transformers", source, processor, lacking=frozenset(lacking))


def _has_head(kind: Kind, config: Any) -> bool:
    return isinstance(kind, Encoder | SentenceEmbedding) or type(stored_kind(config)) is type(kind)


def _content(kind: Kind, examples: Examples | None) -> str:
    return examples.kind if examples else "text" if kind.reads_rows else kind.content or "text"


def _processor(source: str, kind: Kind, examples: Examples | None) -> Any:
    content = _content(kind, examples)
    if content == "array" or not _has_any(source, _TOKENIZER_FILES + _PROCESSOR_FILES):
        return None
    wanted = kind.preprocessor(content)
    if wanted == "processor" and not _has_any(source, _PROCESSOR_FILES):
        if content != "text":
            return None
        wanted = "tokenizer"
    with _explained(source):
        return _OPENERS[wanted](source)


def _with_processor(
    tuned: Checkpoint, base: Checkpoint, source: str, examples: Examples | None
) -> Checkpoint:
    """A trainer's checkpoint often lacks its own."""
    if tuned.library != "transformers" or (examples and examples.kind == "array"):
        return tuned
    if tuned.processor is None and base.processor is None:
        raise LayerkeepError(
            f"Neither {base.source} nor {source} holds a tokenizer or an image processor, as it needs. "
            "Add it with its save_pretrained(FOLDER)."
        )
    if tuned.processor is None:
        return replace(tuned, processor=copy.deepcopy(base.processor))
    if not _vocabulary(base).items() <= _vocabulary(tuned).items():
        raise LayerkeepError(
            f"The models do not belong together: {base.source} and {source} number their tokens differently. "
            "Give the model that it was fine-tuned from as the base."
        )
    return tuned
