"""Only the leading rank talks to a queue. It tells the others each round, and when to save."""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from headrace.job import Job
from headrace.loader import load
from headrace.parallel.ranks import Ranks
from headrace.plans.batch import Batch
from headrace.plans.loader import Loader
from headrace.training.feed import Feed

SAVE, END = "save", "end"


@dataclass(frozen=True)
class Turn:
    manifest: str
    seed: int
    first_step: int
    """The queue's global step when the run began."""

    def loader(self, job: Job, ranks: Ranks) -> Loader:
        return load(
            self.manifest,
            rows_per_step=job.training.rows_per_step,
            rank=ranks.rank,
            world_size=ranks.size,
            seed=self.seed,
            epochs=1,
            plugins=job.folder,
        )

    def numbered(self, loader: Loader, done: int) -> Iterator[Batch]:
        for step, batch in enumerate(loader, done):
            yield batch | {"step": step, "global_step": self.first_step + step}


class FollowerFeed(Feed):
    """It keeps no state, since the leader has it all."""

    def __init__(self, job: Job, ranks: Ranks) -> None:
        self._job, self._ranks, self.steps = job, ranks, job.training.steps

    def batches(self, done: int, save: Callable[[], None]) -> Generator[Batch, None, None]:
        told: Any = None
        while (told := self._ranks.broadcast(told)) != END:
            if told == SAVE:
                save()
                continue
            for batch in told.numbered(told.loader(self._job, self._ranks), done):
                yield batch
                done += 1

    def origins(self) -> list[str]:
        return []

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass
