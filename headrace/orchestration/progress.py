"""Shows a task's progress bars in the UI."""

import time
from contextlib import suppress
from typing import cast
from uuid import UUID

from prefect import artifacts

from headrace.strings.escape import inline_code
from headrace.strings.references import conceal

_MIN_UPDATE_SECONDS = 5


class ProgressArtifacts:
    """A watcher that mirrors a task's progress bars as artifacts.

    Training always gets an artifact. Any other bar gets one only if it lasts for some seconds.
    """

    def __init__(self) -> None:
        self._last_update = time.monotonic()
        self._artifacts: dict[str, UUID] = {}

    def __call__(self, label: str, fraction: float) -> None:
        is_ending = fraction >= 1 and label in self._artifacts
        is_due = time.monotonic() - self._last_update > _MIN_UPDATE_SECONDS
        is_first_step = label == "train" and not self._artifacts
        if not (is_ending or is_due or is_first_step):
            return
        self._last_update = time.monotonic()
        percent = 100 * min(fraction, 1)
        with suppress(Exception):  # an unreachable server must not stop the work
            if label in self._artifacts:
                artifacts.update_progress_artifact(self._artifacts[label], percent)
            else:
                created = artifacts.create_progress_artifact(percent, description=inline_code(conceal(label)))
                self._artifacts[label] = cast(UUID, created)
