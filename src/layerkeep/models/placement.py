"""How the commands load a Transformers model that is too large for one device."""

import re
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from layerkeep.system.errors import LayerkeepError, unknown_choice
from layerkeep.system.extras import library
from layerkeep.system.offloading import is_dispatched

_DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
_LIMIT = re.compile(r"(?P<device>\d+|cpu|mps)=(?P<size>\d+(?:\.\d+)?[KMG]i?B)")


@dataclass(frozen=True)
class Placement:
    in_4_bits: bool = False
    device_map: str | None = None
    max_memory: str | None = None
    """As in "0=10GiB,cpu=30GiB"."""

    def __post_init__(self) -> None:
        if self.device_map not in (None, *_DEVICE_MAPS):
            raise unknown_choice("--device-map", self.device_map, _DEVICE_MAPS)
        if self.in_4_bits and not find_spec("bitsandbytes"):
            raise LayerkeepError("--load-in-4bit needs bitsandbytes. Install it with pip.")
        self._limits()

    @property
    def is_spread(self) -> bool:
        return bool(self.device_map or self.max_memory)

    def options(self, config: Any, device: torch.device, dtype: torch.dtype | None) -> dict[str, Any]:
        """For `from_pretrained`."""
        options: dict[str, Any] = {}
        is_stored_quantised = bool(getattr(config, "quantization_config", None))
        if self.in_4_bits and not is_stored_quantised:
            options["quantization_config"] = library("transformers", "hf").BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
        if self.is_spread:
            options["device_map"], options["max_memory"] = self.device_map or "auto", self._limits()
            options["offload_folder"] = tempfile.mkdtemp(dir=_folder_for_this_process().name)
        elif self.in_4_bits or is_stored_quantised:
            options["device_map"] = {"": device}
        return options

    def _limits(self) -> dict[int | str, str] | None:
        if self.max_memory is None:
            return None
        found = [_LIMIT.fullmatch(part.strip()) for part in self.max_memory.split(",")]
        if not all(found):
            raise LayerkeepError(
                f"Cannot read --max-memory {self.max_memory!r}. Give limits as in 0=10GiB,cpu=30GiB."
            )
        return {int(each[1]) if each[1].isdigit() else each[1]: each[2] for each in found if each}

    def has_placed(self, model: nn.Module) -> bool:
        """Whether loading has put the model where it belongs, so that it must not be moved."""
        return self.is_spread or is_dispatched(model) or bool(getattr(model, "is_quantized", False))


@cache
def _folder_for_this_process() -> tempfile.TemporaryDirectory[str]:
    """For the offloaded weights that are not in the checkpoint's files as they are used."""
    return tempfile.TemporaryDirectory(prefix="layerkeep-")
