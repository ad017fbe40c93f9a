"""Feeds, which supply the training loop with batches and decide when it saves a checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping
from itertools import islice
from typing import Any

from headrace.plans.batch import Batch
from headrace.plans.loader import Loader


class Feed(ABC):
    """A resumable stream of training batches. `headrace.rounds` has the feeds that read from a queue."""

    steps: int | None
    """The total number of steps that the learning-rate schedule spans, or None if it is not known."""

    @abstractmethod
    def batches(self, steps_done: int, save: Callable[[], None], /) -> Generator[Batch, None, None]:
        """Yield this rank's batches for the steps after the first `steps_done`.

        The loop trains on a batch before it asks for the next. Between batches the feed may call `save`,
        which checkpoints all steps so far. That is a collective, so all ranks must call it together.
        """

    def preview(self) -> Iterable[Batch]:
        """Return batches of all ranks that together have every sample of the run, if those are known."""
        return ()

    @abstractmethod
    def origins(self) -> list[str]:
        """Return where each record of the latest step came from, to report if training diverges."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return the feed's position as JSON values. Rank 0's is saved in each checkpoint."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move to the position that rank 0's `state_dict` returned. It is called before `batches`."""


class ManifestFeed(Feed):
    """A fixed number of steps from one manifest, with a checkpoint every `checkpoint_every` steps.

    `first_epoch` gives the batches of all ranks in the plan's first epoch.
    """

    steps: int

    def __init__(
        self, loader: Loader, steps: int, checkpoint_every: int, first_epoch: Iterable[Batch] = ()
    ) -> None:
        self.steps = steps
        self._first_epoch = first_epoch
        self._loader = loader
        self._checkpoint_every = checkpoint_every

    def batches(self, steps_done: int, save: Callable[[], None]) -> Generator[Batch, None, None]:
        for step, batch in enumerate(islice(self._loader, self.steps - steps_done), steps_done + 1):
            yield batch
            if step % self._checkpoint_every == 0:
                save()

    def preview(self) -> Iterable[Batch]:
        return islice(self._first_epoch, self.steps)

    def origins(self) -> list[str]:
        return last_step_origins(self._loader)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)


def last_step_origins(loader: Loader) -> list[str]:
    """Return the origin of each record in the step that `loader` yielded last, over all ranks."""
    return [origin for _, origin in loader.plan.origins(loader.state_dict()["step"] - 1)]
