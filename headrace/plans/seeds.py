"""Seeds and permutations that are the same on every machine, and with every version of NumPy."""

import numpy as np
from numpy.typing import NDArray

from headrace.store.hashing import digest_value


def derive_seed(*key: object) -> int:
    """Return a 63-bit seed that depends on every item of `key`."""
    return int(digest_value(*key)[:16], 16) >> 1


def permutation(size: int, *key: object) -> NDArray[np.intp]:
    """Return a pseudorandom permutation of `range(size)` that depends only on `size` and `key`.

    It sorts the indices by their SplitMix64 hashes. That function is a bijection, so no two hashes are equal
    and the sorting algorithm does not matter.
    """
    hashes = np.arange(size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(derive_seed(*key))
    hashes = (hashes ^ hashes >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    hashes = (hashes ^ hashes >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.argsort(hashes ^ hashes >> np.uint64(31))
