"""Locking tensors with a key, so that a file which is shared does not give away what they hold.

The stream is SHAKE-256 of the key and of an HMAC of the content, which also shows whether a key is right.
"""

import hashlib
import hmac
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from layerkeep.protection import state_file

_TAG_BYTES = 32


def locked(document: dict[str, Any], tensors: dict[str, Tensor], key: str) -> Tensor:
    content = save(state_file.seal(document, tensors))
    tag = hmac.digest(key.encode(), content, "sha256")
    return torch.frombuffer(bytearray(tag + _masked(content, key, tag)), dtype=torch.uint8)


def unlocked(lock: Tensor, keys: Iterable[str]) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
    """None if no key fits."""
    whole = lock.cpu().numpy().tobytes()
    tag = whole[:_TAG_BYTES]
    for key in keys:
        content = _masked(whole[_TAG_BYTES:], key, tag)
        if hmac.digest(key.encode(), content, "sha256") == tag:
            tensors = load(content)
            return json.loads(tensors[state_file.DOCUMENT].numpy().tobytes()), tensors
    return None


def _masked(content: bytes, key: str, tag: bytes) -> bytes:
    stream = hashlib.shake_256(key.encode() + tag).digest(len(content))
    return (np.frombuffer(content, np.uint8) ^ np.frombuffer(stream, np.uint8)).tobytes()
