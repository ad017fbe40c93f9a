"""The held-out split. A record's side depends on its own key alone, so it stays there as the data grows."""

import numpy as np
from numpy.typing import NDArray

from headrace.parts import SIDES, Ledger


def held_out(ledger: Ledger, share: float) -> NDArray[np.bool_]:
    """For each record of a part, whether it is held out. A larger share holds out a superset."""
    keys: NDArray[np.uint32] = np.frombuffer(ledger.split_keys, "<u4")[::4]
    sides = np.frombuffer(ledger.sides, np.uint8)
    return np.where(sides > 0, sides == SIDES.index("held_out"), keys / 2**32 < share)
