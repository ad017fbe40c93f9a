"""Progress bars. They go to standard error, and only to a terminal. A watcher can show them elsewhere."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from tqdm import tqdm
from tqdm.asyncio import tqdm_asyncio

from headrace.strings.escape import escape_control_chars

# tqdm's default is a semaphore between processes, which leaks when a run is killed.
tqdm.set_lock(threading.RLock())

Watcher = Callable[[str, float], None]
"""Takes a bar's label, and the share of it that is done."""

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watch_progress(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


class Bar:
    def __init__(self, label: str, total: int | None, unit: str, done: int) -> None:
        self._label, self._total, self._done = label, total, done
        self._drawn = tqdm(
            desc=escape_control_chars(label),
            total=total,
            initial=done,
            unit=unit,
            unit_scale=unit == "B",
            leave=False,
            disable=None,
        )

    def update(self, amount: int = 1) -> None:
        self._drawn.update(amount)
        self._done += amount
        if self._total and (watcher := _watcher.get()):
            watcher(self._label, self._done / self._total)

    def close(self) -> None:
        self._drawn.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def bar(label: str, total: int | None, unit: str, *, done: int = 0) -> Bar:
    return Bar(label, total, unit, done)


class RemoteBars:
    """The bars of another process, which reports each one's label and share."""

    def __init__(self) -> None:
        self._bars: dict[str, tuple[Bar, int]] = {}

    def show(self, label: str, share: float) -> None:
        shown, done = self._bars.pop(label) if label in self._bars else (bar(label, 100, "%"), 0)
        shown.update(int(100 * share) - done)
        if share < 1:
            self._bars[label] = shown, int(100 * share)
        else:
            shown.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for shown, _done in self._bars.values():
            shown.close()


class SilentTqdm(tqdm_asyncio):  # type: ignore[type-arg]
    """For a library that draws a bar even when it has nothing to fetch."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)
        options["disable"] = True
        super().__init__(*args, **options)
