"""Where the training loop gets its batches, and learns when to save."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from itertools import islice
from typing import Any

from headrace.plans.batch import Batch
from headrace.plans.loader import Loader


class Feed(ABC):
    steps: int | None
    """What the schedule plans for, if that is known."""

    @abstractmethod
    def batches(self, done: int, save: Callable[[], None]) -> Generator[Batch, None, None]:
        """A batch has been trained when the next is asked for. `save` checkpoints all that has been."""

    @abstractmethod
    def origins(self) -> list[str]:
        """The records of the last batch."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class ManifestFeed(Feed):
    """The steps of one manifest."""

    steps: int

    def __init__(self, loader: Loader, steps: int, save_every: int) -> None:
        self._loader, self.steps, self._save_every = loader, steps, save_every

    def batches(self, done: int, save: Callable[[], None]) -> Generator[Batch, None, None]:
        for number, batch in enumerate(islice(self._loader, self.steps - done), done + 1):
            yield batch
            if number % self._save_every == 0:
                save()

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)

    def origins(self) -> list[str]:
        return last_origins(self._loader)


def last_origins(loader: Loader) -> list[str]:
    return [origin for _, origin in loader.plan.origins(loader.state_dict()["step"] - 1)]
