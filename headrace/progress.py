"""Progress bars. They go to standard error, and only to a terminal."""

import threading
from typing import Any

from tqdm import tqdm
from tqdm.asyncio import tqdm_asyncio

# tqdm's default is a semaphore between processes, which leaks when a run is killed.
tqdm.set_lock(threading.RLock())


def bar(label: str, total: int | None, unit: str, *, done: int = 0) -> "tqdm[Any]":
    return tqdm(
        desc=label, total=total, initial=done, unit=unit, unit_scale=unit == "B", leave=False, disable=None
    )


class Silent(tqdm_asyncio):  # type: ignore[type-arg]
    """For a library that draws a bar even when it has nothing to fetch."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        options["disable"] = True
        super().__init__(*args, **options)
