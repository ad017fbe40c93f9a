"""`Learnt`: when a model and its ancestors trained on each record."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.shards.topics import Keys

ENTRY = np.dtype([("identity", "<u8"), ("first", "<u4"), ("last", "<u4"), ("has_left", "?")])
"""`first` and `last` are the generations that trained on the record. With `has_left`, a later generation was
trained while the sources lacked it, and so may have learnt another version."""


@dataclass(frozen=True)
class Learnt:
    """A table of `ENTRY`, sorted by identity. A model that starts from the base is of generation 1."""

    entries: NDArray[Any]

    @property
    def generation(self) -> int:
        return int(self.entries["last"].max(initial=0))

    def look_up(self, identities: Keys) -> NDArray[Any]:
        """Return the entry of each record. One that is not in the table has zeros."""
        found = np.zeros(len(identities), ENTRY)
        found["identity"] = identities
        is_known = np.isin(identities, self.entries["identity"])
        found[is_known] = self.entries[np.searchsorted(self.entries["identity"], identities[is_known])]
        return found

    def extend(self, trained: Keys, new: Keys, present: Keys | None) -> "Learnt":
        """Return the next generation's table.

        `new` are those of `trained` that were new to it. `present` are all in its sources, if that is known.
        """
        entries = self.look_up(np.union1d(self.entries["identity"], trained))
        identities, generation = entries["identity"], self.generation + 1
        is_trained = np.isin(identities, trained)
        entries["first"][np.isin(identities, new)] = generation
        entries["last"][is_trained] = generation
        if present is not None:
            entries["has_left"] |= np.isin(identities, present, invert=True)
        entries["has_left"] &= ~is_trained
        return Learnt(entries)


NOTHING_LEARNT = Learnt(np.empty(0, ENTRY))
