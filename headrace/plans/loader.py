"""The loader, which builds the batches that a plan names for one rank, ahead of time."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from headrace.errors import JobError
from headrace.plans.batch import Batch, Collator
from headrace.plans.plan import Plan, Row
from headrace.store.versions import check_format

_STATE_FORMAT = 1


_WORTH_A_THREAD = 5e-4  # seconds


class Loader(IterableDataset[Batch]):
    """Yields this rank's share of each step.

    It has one position, which moves when a batch is handed out, never when one is built. Iterating again
    continues from there. Behind `DataLoader` workers the position does not move: resume with `seek`.
    """

    def __init__(
        self,
        plan: Plan,
        collator: Callable[[], Collator],
        rank: int,
        world_size: int,
        prefetch: int,
        forced: int | None,
    ) -> None:
        self.plan = plan
        self._collator, self._rank, self._world_size, self._prefetch = collator, rank, world_size, prefetch
        self._step, self._forced = 0, forced

    @property
    def steps(self) -> int | None:
        """The number of steps from start to end, or None if there is no end."""
        return self.plan.length if self._forced is None else self._forced

    def seek(self, step: int) -> None:
        """Makes `step` the next batch. To continue after a batch, give `batch["step"] + 1`."""
        if step < 0:
            raise ValueError(f"Steps count from 0, so there is no step {step}.")
        self._step = int(step)

    def state_dict(self) -> dict[str, Any]:
        """The position. It is the same on every rank, and valid on any rank and world size."""
        return {"format": _STATE_FORMAT, "plan": self.plan.fingerprint, "step": self._step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_format("The loader's state", state.get("format"), _STATE_FORMAT)
        if state["plan"] != self.plan.fingerprint:
            raise JobError(
                "The loader's state belongs to another plan: the data, weights, seed, order or "
                "rows_per_step differ. Open the loader as it was opened when the state was saved."
            )
        self.seek(state["step"])

    def rows(self, start: int = 0) -> Iterator[list[Row]]:
        """This rank's rows of each step, as the plan names them."""
        return (
            self.plan.rows_for_rank(rows, self._rank, self._world_size) for _, rows in self.plan.steps(start)
        )

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        if worker is not None:
            # A DataLoader takes from its workers in turn, which puts these steps back in order.
            yield from self._batches(self._step + worker.id, worker.num_workers)
            return
        while True:  # starts over when the position is moved between two batches
            for batch in _ahead(self._batches(self._step, 1), self._prefetch):
                self._step = expected = batch["step"] + 1
                yield batch
                if self._step != expected:
                    break
            else:
                return

    def _batches(self, start: int, stride: int) -> Iterator[Batch]:
        collate = self._collator()
        planned = self.plan.steps(start, stride)
        if self._forced is not None:
            planned = map(partial(next, planned), ((step, []) for step in range(start, self._forced, stride)))
        for step, rows in planned:
            mine = self.plan.rows_for_rank(rows, self._rank, self._world_size)
            yield {**collate(mine, rows), "step": step}


def _ahead(batches: Iterator[Batch], depth: int) -> Iterator[Batch]:
    """A thread builds ahead only while the reader works between batches. Else it would only cost time."""
    pending: deque[Future[Batch | None]] = deque()
    away = _WORTH_A_THREAD
    with ThreadPoolExecutor(1, "headrace-loader") as thread:
        while (batch := pending.popleft().result() if pending else next(batches, None)) is not None:
            while away >= _WORTH_A_THREAD and len(pending) < depth:
                pending.append(thread.submit(next, batches, None))
            left = perf_counter()
            yield batch
            away = perf_counter() - left
