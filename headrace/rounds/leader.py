"""Rank 0's feed in a run on a queue: yields the batches round by round, and acknowledges the records.

Each round goes through these steps, in order:

1. `RoundPrefetcher` leases its records, prepares them, and writes the round to the journal.
2. Its batches are trained.
3. A checkpoint is saved, which lists the rounds that it holds. Checkpoints lie only between rounds.
4. Its records are acknowledged to the queue, and the journal is updated.

After a crash, a round that is in the checkpoint is acknowledged again, which the queue allows. A round that
is not in it is replayed, or discarded if its lease is lost. So the model learns from each lease at most once,
and the queue counts only what the model has learnt from.
"""

import logging
from collections.abc import Callable, Generator, Mapping
from typing import Any, TypedDict, cast

from headrace.errors import LeaseLostError
from headrace.job.job import JobSource
from headrace.manifest import manifest_path
from headrace.parallel.ranks import Ranks
from headrace.plans.batch import Batch
from headrace.plans.loader import Loader
from headrace.plugin.learner import Learner
from headrace.plugin.queue import Queue
from headrace.rounds.claims import LeaseScheduler
from headrace.rounds.follower import END, SAVE, RoundMessage
from headrace.rounds.prefetch import RoundPrefetcher
from headrace.rounds.prepare import BuildRound, RoundPreparer
from headrace.runs.journal import Journal, Round
from headrace.store.paths import StorePath, modified_time, remove_folder, sorted_glob, write_folder
from headrace.store.versions import check_format
from headrace.training.feed import Feed, last_step_origins
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

FORMAT = 1

_MAX_OLD_WEIGHTS = 2  # kept besides the newest, since a sampler may still be loading one


class RoundsState(TypedDict):
    """The state of a `LeaderFeed` in a checkpoint."""

    format: int
    round: int
    """The number of the first round that the checkpoint does not hold."""
    trained: list[tuple[int, int]]
    """The rounds that it holds and that were not yet acknowledged, each as (number, last global step)."""


class LeaderFeed(Feed):
    """The feed of the one rank that talks to the queue. It broadcasts each round to the `FollowerFeed`s.

    With `follow`, the `learner` publishes its weights after each round, so that samplers can load them.
    """

    _loader: Loader
    """The loader of the round in training. It is set before the first batch is yielded."""

    def __init__(
        self,
        workspace: Workspace,
        source: JobSource,
        queue: Queue,
        run_folder: StorePath,
        build_round: BuildRound,
        learner: Learner,
        ranks: Ranks,
    ) -> None:
        self.steps = workspace.job.training.steps
        self._job = workspace.job
        self._store = workspace.store
        self._queue = queue
        self._run_folder = run_folder
        self._learner = learner
        self._ranks = ranks
        self._journal = Journal(run_folder)
        preparer = RoundPreparer(workspace, source, queue, build_round)
        self._prefetcher = RoundPrefetcher(queue, self._journal, preparer)
        self._start = self._journal.start_or_resume(queue, source.name)
        self._next_round = 0
        self._unacknowledged: dict[int, int] = {}
        """For each round that is trained but not yet acknowledged, by number, its last global step."""

    def state_dict(self) -> dict[str, Any]:
        trained = list(self._unacknowledged.items())
        return dict(RoundsState(format=FORMAT, round=self._next_round, trained=trained))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_format("The state of the rounds", state.get("format"), FORMAT)
        rounds_state = cast(RoundsState, state)
        self._next_round = rounds_state["round"]
        self._unacknowledged = dict(rounds_state["trained"])

    def origins(self) -> list[str]:
        return last_step_origins(self._loader)

    def batches(self, done: int, save: Callable[[], None]) -> Generator[Batch, None, None]:
        try:
            yield from self._iter_all_rounds(done, save)
            self._ranks.broadcast(END)
            self._prefetcher.stop()
            self._prefetcher.join()
            for entry in self._journal.rounds():
                if entry.status == "leased":  # prefetched, but never trained
                    self._requeue(entry)
            self._queue.release(self._start.holder, [])
        finally:  # after an error the leases stay, so that a restart can replay their rounds
            self._prefetcher.stop()
            self._queue.close()
            self._prefetcher.join()

    def _iter_all_rounds(self, steps_done: int, save: Callable[[], None]) -> Generator[Batch, None, None]:
        """Yield the batches of the replayed rounds and then of new ones, and commit between rounds."""
        entries = self._journal.rounds()
        replays = self._recover(entries)
        self._publish_progress(steps_done)
        if self._is_finished(steps_done):
            return
        scheduler = LeaseScheduler(
            self._queue, self._start, self._job.seed, lambda: bool(self._prefetcher.leases)
        )
        leases = scheduler.iter_leases(self._job.training.epochs or 1)
        uncommitted: list[Round] = []
        steps_saved = steps_done
        for entry in self._prefetcher.iter_rounds(replays, leases, len(entries)):
            if entry is not None:
                is_held = self._renew_lease(entry)
                if is_held:
                    for batch in self._iter_round(entry, steps_done):
                        yield batch
                        steps_done += 1
                    self._next_round = entry.number + 1
                    self._unacknowledged[entry.number] = self._start.first_step + steps_done - 1
                    uncommitted.append(entry)
                    self._publish_progress(steps_done)
                else:
                    self._discard(entry)
            if self._is_finished(steps_done):
                break
            # Commit early if no round can be leased: the scheduler may be waiting for these very records, or
            # for a sampler that waits for their acknowledgement. Without new steps, no checkpoint is needed.
            new_steps = steps_done - steps_saved
            if entry is None or not new_steps or new_steps >= self._job.execution.checkpoint_every:
                self._commit(uncommitted, save if new_steps else None)
                steps_saved = steps_done
        self._commit(uncommitted, save if steps_done > steps_saved else None)

    def _recover(self, entries: list[Round]) -> list[Round]:
        """Bring the queue and the journal in line with the checkpoint, and return the rounds to replay."""
        for entry in entries:
            if entry.status != "leased":
                continue
            self._queue.fail(entry.token, entry.failed)
            if entry.number in self._unacknowledged:
                self._acknowledge(entry, self._unacknowledged[entry.number])
                continue
            is_held = self._queue.renew(entry.lease)
            if is_held:
                self._prefetcher.leases[entry.token] = entry.lease
            else:
                self._discard(entry)
        self._unacknowledged.clear()
        # End every other lease of this run. A crash may have come before one reached the journal.
        self._queue.release(self._start.holder, list(self._prefetcher.leases))
        return [entry for entry in entries[self._next_round :] if entry.status != "discarded"]

    def _iter_round(self, entry: Round, steps_done: int) -> Generator[Batch, None, None]:
        """Broadcast a round, and yield this rank's batches of it. A round that kept no record has none."""
        log.info(entry.account.describe_round(entry.number, "records"))
        if entry.account.kept:
            manifest = manifest_path(self._store, entry.manifest)
            message = RoundMessage(str(manifest), entry.seed(self._job.seed), self._start.first_step)
            self._ranks.broadcast(message)
            self._learner.prepare_round(message.create_loader(self._job, self._ranks))
            self._loader = message.create_loader(self._job, self._ranks)
            yield from message.number_batches(self._loader, steps_done)

    def _commit(self, uncommitted: list[Round], save: Callable[[], None] | None) -> None:
        """Save a checkpoint if `save` is given, and then acknowledge the rounds and empty their list.

        Raises `LeaseLostError` before saving if a lease is lost, since others may train those records too.
        """
        if save:
            for entry in uncommitted:
                is_held = self._renew_lease(entry)
                if not is_held:
                    raise LeaseLostError("A lease ran out before its round was saved. Raise `lease_seconds`.")
            self._ranks.broadcast(SAVE)
            save()
        while uncommitted:
            entry = uncommitted.pop(0)
            self._acknowledge(entry, self._unacknowledged.pop(entry.number))

    def _renew_lease(self, entry: Round) -> bool:
        """Renew a round's lease, and return whether this run may still train on its records."""
        # An acknowledged round has no lease. It is replayed if the checkpoint that held it was corrupt.
        if entry.status == "acknowledged":
            return True
        return self._queue.renew(entry.lease)

    def _acknowledge(self, entry: Round, last_step: int) -> None:
        """Tell the queue that a round is trained, and only then note that in the journal."""
        self._queue.acknowledge(entry.lease, last_step)
        entry.status = "acknowledged"
        entry.last_step = last_step
        self._journal.write(entry)
        self._prefetcher.forget_lease(entry.token)

    def _requeue(self, entry: Round) -> None:
        """Mark a round as discarded in the journal, and only then return its records to the queue."""
        entry.status = "discarded"
        entry.last_step = None
        self._journal.write(entry)
        self._queue.requeue(entry.lease)
        self._prefetcher.forget_lease(entry.token)

    def _discard(self, entry: Round) -> None:
        """Give up a round whose lease is lost, with a warning."""
        log.warning(
            "Round %d is discarded: its lease ran out, and others took records of it.", entry.number + 1
        )
        self._requeue(entry)

    def _publish_progress(self, steps_done: int) -> None:
        """Tell the queue the global step. With `follow`, also publish the weights, and delete old ones."""
        weights = None
        if self._queue.settings.follow:
            # After a discarded round the same step has other weights, so the round is in the name too.
            weights = self._run_folder / "weights" / f"step-{steps_done:08d}-round-{self._next_round}"
            if not weights.exists():
                with write_folder(weights) as temp_folder:
                    self._learner.publish(temp_folder)
        self._queue.publish(self._start.first_step + steps_done, weights)
        old_weights = set(sorted_glob(self._run_folder, "weights/step-*")) - {weights}
        for folder in sorted(old_weights, key=modified_time)[:-_MAX_OLD_WEIGHTS]:
            remove_folder(folder)

    def _is_finished(self, steps_done: int) -> bool:
        return self.steps is not None and steps_done >= self.steps
