"""The feed of the ranks other than rank 0 in a run on a queue, and the messages that they follow.

Only rank 0 talks to the queue. It broadcasts a `RoundMessage` for each round, `SAVE` for each checkpoint, and
`END` after the last round.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from headrace.job import Job
from headrace.loader import load
from headrace.parallel.ranks import Ranks
from headrace.plans.batch import Batch
from headrace.plans.loader import Loader
from headrace.training.feed import Feed

SAVE = "save"
END = "end"


@dataclass(frozen=True)
class RoundMessage:
    """All that a rank needs to load its batches of one round."""

    manifest: str
    seed: int
    first_step: int
    """The queue's global step when the run began."""

    def create_loader(self, job: Job, ranks: Ranks) -> Loader:
        """Return this rank's loader for one pass over the round."""
        return load(
            self.manifest,
            rows_per_step=job.training.rows_per_step,
            rank=ranks.rank,
            world_size=ranks.size,
            seed=self.seed,
            epochs=1,
            plugins=job.folder,
        )

    def number_batches(self, loader: Loader, steps_done: int) -> Iterator[Batch]:
        """Yield the loader's batches, with `step` counted over the run and `global_step` over the queue."""
        for step, batch in enumerate(loader, steps_done):
            yield batch | {"step": step, "global_step": self.first_step + step}


class FollowerFeed(Feed):
    """A feed that does what rank 0's `LeaderFeed` broadcasts. It has no state, since rank 0 keeps it all."""

    def __init__(self, job: Job, ranks: Ranks, prepare_round: Callable[[Iterable[Batch]], None]) -> None:
        self._prepare_round = prepare_round
        self._job = job
        self._ranks = ranks
        self.steps = job.training.steps

    def batches(self, done: int, save: Callable[[], None]) -> Generator[Batch, None, None]:
        message: Any = None
        while True:
            message = self._ranks.broadcast(message)  # only rank 0's argument counts
            if message == END:
                return
            if message == SAVE:
                save()
                continue
            self._prepare_round(message.create_loader(self._job, self._ranks))
            loader = message.create_loader(self._job, self._ranks)
            for batch in message.number_batches(loader, done):
                yield batch
                done += 1

    def origins(self) -> list[str]:
        return []

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass
