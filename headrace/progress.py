"""Progress bars. They are drawn on standard error if it is a terminal, and can be forwarded elsewhere."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from tqdm import tqdm
from tqdm.asyncio import tqdm_asyncio

from headrace.strings.escape import escape_control_chars

# tqdm's default lock is a semaphore between processes, which leaks when a run is killed.
tqdm.set_lock(threading.RLock())

ProgressCallback = Callable[[str, float], None]
"""Takes a bar's label, and the fraction of its work that is done."""

_callback: ContextVar[ProgressCallback | None] = ContextVar("progress_callback", default=None)


@contextmanager
def watch_progress(callback: ProgressCallback) -> Iterator[None]:
    """Call `callback` whenever a bar that has a total is updated in this context."""
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)


class ProgressBar:
    """A `tqdm` bar that also reports to the callback of `watch_progress`, and vanishes when it is closed."""

    def __init__(self, label: str, total: int | None, unit: str, done: int) -> None:
        self._label = label
        self._total = total
        self._done = done
        self._tqdm = tqdm(
            desc=escape_control_chars(label),
            total=total,
            initial=done,
            unit=unit,
            unit_scale=unit == "B",
            leave=False,
            disable=None,
        )

    def update(self, amount: int = 1) -> None:
        """Advance the bar by `amount` units."""
        self._tqdm.update(amount)
        self._done += amount
        callback = _callback.get()
        if self._total and callback:
            callback(self._label, self._done / self._total)

    def close(self) -> None:
        self._tqdm.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_bar(label: str, total: int | None, unit: str, *, done: int = 0) -> ProgressBar:
    """Open a progress bar that starts at `done`. `total` is None if unknown, and the unit "B" means bytes."""
    return ProgressBar(label, total, unit, done)


class RemoteBars:
    """Draws the bars of another process, such as a rank, from what its `ProgressCallback` receives."""

    def __init__(self) -> None:
        self._bars: dict[str, tuple[ProgressBar, int]] = {}  # by label, each open bar and its percentage

    def show(self, label: str, fraction: float) -> None:
        """Move the bar of that label to `fraction`. It is opened on first use, and closed at 1."""
        if label in self._bars:
            progress_bar, old_percent = self._bars.pop(label)
        else:
            progress_bar, old_percent = open_bar(label, 100, "%"), 0
        percent = int(100 * fraction)
        progress_bar.update(percent - old_percent)
        if fraction < 1:
            self._bars[label] = progress_bar, percent
        else:
            progress_bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for progress_bar, _percent in self._bars.values():
            progress_bar.close()


class SilentTqdm(tqdm_asyncio):  # type: ignore[type-arg]
    """A `tqdm` that draws nothing. `huggingface_hub` would show a bar even with nothing to download."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        options["disable"] = True
        super().__init__(*args, **options)
