"""`Loader`, which builds one rank's batches from a plan, and prefetches them in a thread."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice, starmap
from time import perf_counter
from typing import Any, TypedDict

from torch.utils.data import IterableDataset, get_worker_info

from headrace.errors import JobError
from headrace.plans.batch import Batch, BulkCollator, Collator
from headrace.plans.plan import Plan, Row
from headrace.store.versions import check_format

_STATE_FORMAT = 1

_MIN_PREFETCH_SECONDS = 5e-4
"""Prefetching pays only if the consumer spends at least this long on a batch."""


class LoaderState(TypedDict):
    """The keys of `Loader.state_dict`. Checkpoints store it as JSON."""

    format: int
    """The version of this format."""
    plan: str
    """The fingerprint of the data and its order. See `Plan.fingerprint`."""
    step: int
    """The number of the next batch, from 0."""


class Loader(IterableDataset[Batch]):
    """Yields one rank's batch for each step, and resumes exactly at any step. `headrace.load` creates it.

    A batch is a dict with the keys of the job's kind, and `step`. All ranks get the same number of batches,
    and together they hold the same samples for every world size.

    The loader has one position: the number of the next step. It advances when a batch is yielded, and not
    when one is prefetched. A new `for` loop continues from there, so call `seek(0)` to start again.

        loader = headrace.load(manifest, rank=rank, world_size=world_size)
        loader.load_state_dict(checkpoint["loader"])
        for batch in loader:
            ...
            checkpoint["loader"] = loader.state_dict()

    `DataLoader(loader, batch_size=None, num_workers=n)` gives the same batches in the same order. Its workers
    have copies of the loader, so the position does not advance: resume with `seek(batch["step"] + 1)`.

    Iteration, `steps`, `seek`, `state_dict` and `load_state_dict` are stable. The constructor, `plan` and
    `rows` are the engine's, and may change.
    """

    def __init__(
        self,
        plan: Plan,
        create_collator: Callable[[], Collator],
        rank: int,
        world_size: int,
        prefetch: int,
        fixed_steps: int | None,
    ) -> None:
        self.plan = plan
        """The global batches, of which this loader builds one rank's slice."""
        self._create_collator = create_collator
        self._rank = rank
        self._world_size = world_size
        self._prefetch = prefetch
        self._fixed_steps = fixed_steps
        self._step = 0

    @property
    def steps(self) -> int | None:
        """The total number of steps, whatever the position, or None if the loader is endless."""
        return self.plan.num_steps if self._fixed_steps is None else self._fixed_steps

    def seek(self, step: int) -> None:
        """Make `step`, counted from 0, the next batch. This replays nothing, and works inside a loop too."""
        if step < 0:
            raise ValueError(f"Steps count from 0, so there is no step {step}.")
        self._step = int(step)

    def state_dict(self) -> dict[str, Any]:
        """Return the position, as a `LoaderState` of JSON values.

        The state is the same on every rank, and can be loaded on any rank and with any world size.
        """
        # Declared as a plain dict, which is what torch's `Stateful` protocol requires.
        return dict(LoaderState(format=_STATE_FORMAT, plan=self.plan.fingerprint, step=self._step))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move to the position that `state_dict` returned.

        Raise `JobError` if the state was saved with other data, weights, `seed`, `shuffle` or
        `rows_per_step`. `epochs` and `steps` may differ, so that a run can be extended.
        """
        check_format("The loader's state", state.get("format"), _STATE_FORMAT)
        if state["plan"] != self.plan.fingerprint:
            raise JobError(
                "The loader's state belongs to another plan: the data, weights, seed, order or "
                "rows_per_step differ. Open the loader as it was opened when the state was saved."
            )
        self.seek(state["step"])

    def rows(self, start: int = 0) -> Iterator[list[Row]]:
        """Yield this rank's rows for each step of the plan, without building batches or moving."""
        return (
            self.plan.rows_for_rank(rows, self._rank, self._world_size) for _, rows in self.plan.steps(start)
        )

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        if worker is not None:
            # A DataLoader takes from its workers in turn, which puts these steps back in order.
            yield from self._build_batches(self._step + worker.id, worker.num_workers)
            return
        while True:
            for batch in _prefetch_batches(self._build_batches(self._step, 1), self._prefetch):
                next_step = batch["step"] + 1
                self._step = next_step
                yield batch
                if self._step != next_step:  # the consumer moved the position, so start over from there
                    break
            else:
                return

    def _build_batches(self, start: int, stride: int) -> Iterator[Batch]:
        collate, steps = self._create_collator(), self._iter_steps(start, stride)
        count = 1  # it doubles, so that the first batch does not wait for others
        while chunk := list(islice(steps, count)):
            calls = [(self.plan.rows_for_rank(rows, self._rank, self._world_size), rows) for _, rows in chunk]
            batches: Iterator[Mapping[str, Any]] = starmap(collate, calls)
            if isinstance(collate, BulkCollator):
                batches = collate.collate_steps(calls)
                count = max(min(2 * count, collate.rows_at_once // len(calls[0][0])), 1)
            for (step, _), batch in zip(chunk, batches, strict=True):
                yield {**batch, "step": step}

    def _iter_steps(self, start: int, stride: int) -> Iterator[tuple[int, list[Row]]]:
        """Yield the plan's steps, cut short or extended with empty steps if their number is fixed."""
        plan_steps = self.plan.steps(start, stride)
        if self._fixed_steps is None:
            return plan_steps
        return (next(plan_steps, (step, [])) for step in range(start, self._fixed_steps, stride))


def _prefetch_batches(batches: Iterator[Batch], depth: int) -> Iterator[Batch]:
    """Yield `batches`, and build up to `depth` of them ahead in a thread.

    The thread is used only while the consumer does work between batches. Otherwise there is nothing to
    overlap with, and handing batches over would only cost time.
    """
    pending: deque[Future[Batch | None]] = deque()
    consumer_seconds = _MIN_PREFETCH_SECONDS
    with ThreadPoolExecutor(1, "headrace-loader") as executor:
        while True:
            batch = pending.popleft().result() if pending else next(batches, None)
            if batch is None:
                return
            while consumer_seconds >= _MIN_PREFETCH_SECONDS and len(pending) < depth:
                pending.append(executor.submit(next, batches, None))
            yield_time = perf_counter()
            yield batch
            consumer_seconds = perf_counter() - yield_time
