"""Random numbers that depend on a sample's index alone, so that batching cannot change them.

NumPy's and torch's generators give only the next numbers of a stream. These are for any array of indices at
once, and stored runs and states rest on their values.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def uniform(seed: int, *counters: ArrayLike) -> NDArray[np.float64]:
    """One number in (0, 1) for each element of the broadcast `counters`."""
    state = _mix(np.array([seed % 2**64], dtype=np.uint64))
    for counter in counters:
        state = _mix(state ^ np.asarray(counter).astype(np.uint64))
    return ((state >> np.uint64(12)).astype(np.float64) + 0.5) / 2.0**52


def _mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 step (Steele, Lea and Flood 2014)."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
