"""The types of a batch, and of the function that builds one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from headrace.plans.plan import Row

Batch = dict[str, Any]
"""A batch of any kind. Each built-in kind describes its own keys with a subclass of `BatchKeys`."""


class BatchKeys(TypedDict):
    """The keys that the engine adds to what a collator returns."""

    step: NotRequired[int]
    """The step's number, from 0. The loader adds it to every batch."""
    global_step: NotRequired[int]
    """The queue's global step, for a run that trains in rounds."""


Collator = Callable[[Sequence[Row], Sequence[Row]], Mapping[str, Any]]
"""Builds a batch from this rank's rows and all rows of the step."""

StepRows = tuple[Sequence[Row], Sequence[Row]]
"""The arguments of a `Collator`."""


class BulkCollator(ABC):
    """A `Collator` that is faster when the loader gives it many steps at once."""

    rows_at_once: int
    """The most local rows that it should get, unless they are one step."""

    @abstractmethod
    def collate_steps(self, steps: Sequence[StepRows]) -> Iterator[Mapping[str, Any]]:
        """Yield the batch of each step. It must not depend on the other steps."""

    def __call__(self, local_rows: Sequence[Row], global_rows: Sequence[Row]) -> Mapping[str, Any]:
        return next(self.collate_steps([(local_rows, global_rows)]))
