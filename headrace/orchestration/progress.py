"""Shows a task's progress bars in the UI."""

import time
from contextlib import suppress
from uuid import UUID

from prefect import artifacts

from headrace.strings.escape import inline_code

_SECONDS = 5


class ProgressArtifacts:
    """A bar gets an artifact once it has taken a while, and training always does."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._shown: dict[str, UUID] = {}

    def __call__(self, label: str, share: float) -> None:
        closing = share >= 1 and label in self._shown
        if not (
            closing or time.monotonic() - self._last > _SECONDS or (label == "train" and not self._shown)
        ):
            return
        self._last = time.monotonic()
        with suppress(Exception):  # a server that is away must not stop the work
            if label in self._shown:
                artifacts.update_progress_artifact(self._shown[label], 100 * min(share, 1))
            else:
                self._shown[label] = artifacts.create_progress_artifact(
                    100 * min(share, 1), description=inline_code(label)
                )  # type: ignore[assignment]
