"""The tokens that a model drew for passages without a user's words, kept on disk for the next run."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import astuple
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from layerkeep.adapters.layers import is_readable
from layerkeep.adapters.names import factors_of, is_factor
from layerkeep.calling.packing import input_device
from layerkeep.system.files import atomic_write, cache_folder
from layerkeep.system.sharding.shards import layout_of
from layerkeep.writing.passages import Passage

MOST_BYTES = 2**24
_WORDS_A_ROW = 1023  # odd, so that changing every sign changes each row's sum


class DrawCache:
    def __init__(self, model: Any, seed: int) -> None:
        self._model, self._seed = model, seed

    @contextmanager
    def replayed(self, passages: Mapping[int, Passage]) -> Iterator[list[list[int]]]:
        """Finishes the passages if their draws are known. Else the list is empty, to be filled and kept."""
        path, draws = self._path(passages), []
        if path:
            with suppress(OSError, ValueError):  # a miss
                draws = json.loads(path.read_bytes())
                path.touch()
        is_known = bool(draws)
        for passage, tokens in zip(passages.values(), draws, strict=is_known):
            for token in tokens:
                passage.extend(token)
        yield draws
        if path and not is_known:
            with suppress(OSError):  # the run does not need it
                _keep(path, draws)

    def _path(self, passages: Mapping[int, Passage]) -> Path | None:
        if any(passage.is_private for passage in passages.values()) or not self._model_digest:
            return None
        planned = {place: astuple(passage) for place, passage in passages.items()}
        described = json.dumps(
            [version("layerkeep"), self._model_digest, self._seed, planned], default=sorted
        )
        return cache_folder() / "passages" / f"{hashlib.sha256(described.encode()).hexdigest()}.json"

    @cached_property
    def _model_digest(self) -> str | None:
        """None where weights are quantised, offloaded or sharded."""
        model, weights = self._model, dict(self._model.named_parameters())
        if any(layout_of(each) or not is_readable(each) for each in weights.values()):
            return None
        # Of a new adapter's factors one is zero, and the other is random and has no effect.
        zeros = [name for name, weight in weights.items() if is_factor(name) and not weight.any()]
        idle = {factor for name in zeros for factor in factors_of(name)}
        # The outputs show what no tensor does, such as an adapter's scale or autocast.
        outputs = model(input_ids=torch.arange(2, device=input_device(model))[None]).logits
        digest = hashlib.sha256(model.config.to_json_string().encode())
        for tensor in (*(weights[name] for name in weights if name not in idle), *model.buffers(), outputs):
            digest.update(_sums(tensor).cpu().numpy().tobytes())
        return digest.hexdigest()


def _sums(tensor: Tensor) -> Tensor:
    """Of its bits, by row and by column. They are taken where it lies, since moving it would be slow."""
    content = tensor.detach().flatten().contiguous().view(torch.uint8)
    whole = len(content) - len(content) % (4 * _WORDS_A_ROW)
    words = content[:whole].view(torch.int32).view(-1, _WORDS_A_ROW)
    return torch.cat([*(words.sum(side, dtype=torch.int32) for side in (0, 1)), content[whole:].int()])


def _keep(path: Path, draws: list[list[int]]) -> None:
    """What was used longest ago makes room."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps(draws), encoding="utf-8")
    total = 0
    for each in sorted(path.parent.glob("*.json"), key=lambda each: -each.stat().st_mtime_ns):
        if (total := total + each.stat().st_size) > MOST_BYTES:
            each.unlink(missing_ok=True)
