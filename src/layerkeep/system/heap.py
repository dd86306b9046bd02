"""Handing the memory of freed tensors back to the system."""

import ctypes
import sys

from torch import Tensor

_LEAST_BYTES = 2**20
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory(like: Tensor) -> None:
    """For a loop that makes and frees tensors such as `like`, and keeps a small object in each round.

    glibc puts that object into the freed space, which is then too small for the next tensor. So the process
    would grow by a tensor in each round.
    """
    if _TRIM is not None and like.is_cpu and like.nbytes >= _LEAST_BYTES:
        _TRIM(0)
