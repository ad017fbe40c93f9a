"""Seeded permutations that are the same on every machine, and with every version of NumPy."""

import numpy as np
from numpy.typing import NDArray

from headrace.store.hashing import digest_value


def derive_seed(*key: object) -> int:
    """A 63-bit seed that depends on every item of `key`."""
    return int(digest_value(*key)[:16], 16) >> 1


def permutation(size: int, *key: object) -> NDArray[np.intp]:
    # SplitMix64 is a bijection, so no two sort keys are equal and the sort's method does not matter.
    keys = np.arange(size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(derive_seed(*key))
    keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.argsort(keys ^ keys >> np.uint64(31))
