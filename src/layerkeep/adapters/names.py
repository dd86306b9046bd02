"""The names that PEFT gives to the modules and parameters that it wraps, copies and adds."""

import re
from functools import lru_cache

from layerkeep.system.wrappers import without_wrappers

PREFIX = "base_model.model."
WRAPPED = ("base_layer", "original_module")
"""The children under which a layer lies once it is adapted, and once it is copied."""

_WRAPPER_STEP = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.|$)")
_LORA_PART = re.compile(r"\.lora_(?:(?:A|B|magnitude_vector)\.[^.]+\.(?:weight|bias)|embedding_[AB]\.[^.]+)$")
_OWNER = re.compile(r"(?P<layer>.*)\.(?:lora_\w+|modules_to_save)\.(?P<adapter>[^.]+)")


@lru_cache(maxsize=2**14)
def plain_name(name: str) -> str:
    """Without what PEFT adds."""
    return _WRAPPER_STEP.sub("", without_wrappers(name.removeprefix(PREFIX)))


def other_spelling(name: str) -> str:
    """The name with the prefix of PEFT's wrapper if it lacks that, and without it if it has it."""
    return name.removeprefix(PREFIX) if name.startswith(PREFIX) else PREFIX + name


def before_adapting(name: str) -> str:
    return name.replace(".base_layer.", ".")


def is_copy(name: str) -> bool:
    """Of a module in `modules_to_save`, which trains in the original's place."""
    return ".modules_to_save." in name


def is_original(name: str) -> bool:
    """Of a module that has such a copy."""
    return ".original_module." in name


def is_adapted_weight(name: str) -> bool:
    return name.endswith(".base_layer.weight")


def is_lora(name: str) -> bool:
    """Of LoRA or of any variant of it."""
    return ".lora_" in name


def is_adapter_part(name: str) -> bool:
    """Of plain LoRA or DoRA."""
    return bool(_LORA_PART.search(name))


def is_magnitude(name: str) -> bool:
    return ".lora_magnitude_vector." in name


def is_factor(name: str) -> bool:
    return is_adapter_part(name) and not is_magnitude(name) and not name.endswith(".bias")


def is_down_factor(name: str) -> bool:
    return is_factor(name) and name == factors_of(name)[0]


def factors_of(name: str) -> tuple[str, str]:
    """The names of A and B, from either."""
    down, up = (re.sub(r"(\.lora(?:_embedding)?)_[AB]\.", rf"\1_{letter}.", name) for letter in "AB")
    return down, up


def layer_and_adapter(name: str) -> tuple[str, str]:
    """For a part of an adapter or of a copy: the path of the layer that holds it, and the adapter's name."""
    found = _OWNER.match(name)
    assert found, name
    return found["layer"], found["adapter"]
