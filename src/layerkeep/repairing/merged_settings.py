"""The settings of a merge: what one tuning changed is kept, and a true conflict is refused."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

from layerkeep.models.loading import TIMM_PREPROCESSING, explained_error, quiet_transformers
from layerkeep.system.errors import LayerkeepError
from layerkeep.system.user_text import listing

# These follow from the merged weights, or only say where a model came from.
_IGNORED = re.compile(
    r"^_|^(architectures|transformers_version|dtype|id2label|label2id|num_labels|vocab_size|"
    r"tie_word_embeddings|use_cache|finetuning_task|processor_class)$"
)
# Tunings may disagree on these without a change in any answer.
_HARMLESS = re.compile(r"_token_id$|^pad_token$|drop")


def with_merged_settings(merged: Any, base: Any, tunings: Sequence[Any]) -> Any:
    """`merged`, which is a copy of the first tuning, or a new model on the same weights."""
    if hasattr(merged, "pretrained_cfg"):
        before, *after = (
            {key: getattr(model, "pretrained_cfg", {}).get(key) for key in TIMM_PREPROCESSING}
            for model in (base, *tunings)
        )
        merged.pretrained_cfg = {**merged.pretrained_cfg, **_changes("preprocessing", before, after)}
    if not hasattr(merged, "from_pretrained"):
        return merged

    before, *after = (_as_dict(model, "config") for model in (base, *tunings))
    changes, generation = _changes("configuration", before, after), getattr(merged, "generation_config", None)
    if all(key == "problem_type" or _HARMLESS.search(key) for key in changes):
        merged.config.update(changes)
    else:  # a module reads most settings only when it is made
        config = type(merged.config).from_dict(after[0] | changes)
        failure = f"Could not make the merge with the changed {listing(list(changes))}"
        with explained_error(failure, "Give the tunings the same configuration."), quiet_transformers():
            options = {"config": config, "state_dict": merged.state_dict(), "dtype": merged.dtype}
            merged = type(merged).from_pretrained(None, **options).to(merged.device)

    if generation is not None:
        before, *after = (_as_dict(model, "generation_config") for model in (base, *tunings))
        vars(generation).update(_changes("generation settings", before, after))
        stops = [own.get("eos_token_id") for own in after]
        if any(own != stops[0] for own in stops):  # each task's answers end in its own way
            tokens = (token for own in stops for token in (own if isinstance(own, list) else [own]))
            generation.eos_token_id = [token for token in dict.fromkeys(tokens) if token is not None]
        merged.generation_config = generation
    return merged


def merged_processor(base: Any, tunings: Sequence[Any]) -> Any:
    """Of tokenizers with one vocabulary, of image processors, or of processors that hold both."""
    first = tunings[0]
    if hasattr(first, "get_attributes"):
        first = copy.copy(first)
        for name in first.get_attributes():
            setattr(
                first, name, merged_processor(getattr(base, name), [getattr(own, name) for own in tunings])
            )
        return first
    if hasattr(first, "to_dict"):
        changes = _changes("image processor", base.to_dict(), [own.to_dict() for own in tunings])
        return type(first).from_dict(first.to_dict() | changes) if changes else first
    if first is not None:
        first = copy.deepcopy(first)
        before, *after = (
            own.special_tokens_map | {"chat_template": own.chat_template} for own in (base, *tunings)
        )
        for key, value in _changes("tokenizer", before, after).items():
            setattr(first, key, value)
    return first


def _as_dict(model: Any, name: str) -> dict[str, Any]:
    return dict(getattr(getattr(model, name, None), "to_dict", dict)())


def _changes(what: str, base: Mapping[str, Any], tunings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The settings that the first tuning has to take over from the others."""
    found = {}
    for key in dict.fromkeys(key for own in tunings for key in own):
        values = [own.get(key) for own in tunings]
        if _IGNORED.search(str(key)) or all(value == values[0] for value in values):
            continue
        if all(isinstance(value, dict) for value in values):
            inner = base.get(key) if isinstance(base.get(key), dict) else None
            merged = values[0] | _changes(f"{what}'s {key}", inner or {}, values)  # type: ignore[arg-type, operator]
        else:
            (first, merged), *others = (pair for pair in enumerate(values, 1) if pair[1] != base.get(key))
            for number, value in others:
                if value != merged and not _HARMLESS.search(key):
                    raise LayerkeepError(
                        f"Tunings {first} and {number} changed {key} in the {what} in different ways, to "
                        f"{merged!r:.60} and {value!r:.60}. A merge can have only one. Give both the same."
                    )
        if merged != values[0]:
            found[key] = merged
    return found
