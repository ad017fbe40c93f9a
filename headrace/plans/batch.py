"""The types of a batch, and of the function that builds one."""

from collections.abc import Callable, Mapping, Sequence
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
