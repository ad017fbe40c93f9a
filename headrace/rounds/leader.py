"""The batches of a queue, round by round.

A record is acknowledged only once a checkpoint holds its training, and checkpoints lie between rounds. So
after any crash, each round is either in the checkpoint and acknowledged again, or not in it and replayed.
"""

import logging
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any

from headrace.errors import LeaseLostError
from headrace.job.job import JobSource
from headrace.manifest import manifest_path
from headrace.parallel.ranks import Ranks
from headrace.plans.batch import Batch
from headrace.plugin.queue import Queue
from headrace.rounds.claims import Claims
from headrace.rounds.follower import END, SAVE, Turn
from headrace.rounds.journal import Journal, Round
from headrace.rounds.prefetch import RoundPrefetcher
from headrace.rounds.prepare import BuildRound, RoundPreparer
from headrace.store.paths import StorePath, modified_time, remove_folder, sorted_glob, write_folder
from headrace.store.versions import check_format
from headrace.training.feed import Feed, last_origins
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

FORMAT = 1

_KEPT_WEIGHTS = 3


class LeaderFeed(Feed):
    def __init__(
        self,
        workspace: Workspace,
        source: JobSource,
        queue: Queue,
        run: StorePath,
        build: BuildRound,
        publish: Callable[[Path], None],
        ranks: Ranks,
    ) -> None:
        self._job, self._store, self._queue, self._run, self._publish = (
            workspace.job,
            workspace.store,
            queue,
            run,
            publish,
        )
        self.steps, self._ranks = self._job.training.steps, ranks
        self._journal = Journal(run)
        self._supply = RoundPrefetcher(queue, self._journal, RoundPreparer(workspace, source, queue, build))
        self._start = self._journal.start(queue, source.name)
        self._next = 0
        self._trained: dict[int, int] = {}
        """The rounds that have yet to be acknowledged, each with the global step at which it ended."""

    def state_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, "round": self._next, "trained": list(self._trained.items())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_format("The state of the rounds", state.get("format"), FORMAT)
        self._next, self._trained = state["round"], dict(state["trained"])

    def origins(self) -> list[str]:
        return last_origins(self._loader)

    def batches(self, done: int, save: Callable[[], None]) -> Generator[Batch, None, None]:
        try:
            yield from self._batches(done, save)
            self._ranks.broadcast(END)
            self._supply.stop()
            self._supply.join()
            for entry in self._journal.rounds():  # those that were prepared ahead
                if entry.status == "leased":
                    self._end(entry, None)
            self._queue.release(self._start.holder, [])
        finally:  # after a fault the leases stay, so that a restart finds its rounds
            self._supply.stop()
            self._queue.close()
            self._supply.join()

    def _batches(self, done: int, save: Callable[[], None]) -> Generator[Batch, None, None]:
        entries = self._journal.rounds()
        replays = self._recover(entries)
        self._announce(done)
        claims = Claims(self._queue, self._start, self._job.seed, lambda: bool(self._supply.held))
        rounds = self._supply.rounds(replays, claims.leases(self._job.training.epochs or 1), len(entries))
        unsaved: list[Round] = []
        saved = done
        for entry in () if self._finished(done) else rounds:
            if entry and self._holds(entry):
                for batch in self._of(entry, done):
                    yield batch
                    done += 1
                self._next, self._trained[entry.number] = entry.number + 1, self._start.first_step + done - 1
                unsaved.append(entry)
                self._announce(done)
            elif entry:
                self._discard(entry)
            if self._finished(done):
                break
            # What is awaited may be these very records, or a sampler that waits for their acknowledgement.
            if entry is None or done == saved or done - saved >= self._job.execution.checkpoint_every:
                self._settle(unsaved, save if done > saved else None)
                saved = done
        self._settle(unsaved, save if done > saved else None)

    def _recover(self, entries: list[Round]) -> list[Round]:
        """Repeats the checkpoint's acknowledgements, and returns the rounds to replay."""
        for entry in (entry for entry in entries if entry.status == "leased"):
            self._queue.fail(entry.token, entry.failed)
            if entry.number in self._trained:
                self._end(entry, self._trained[entry.number])
            elif self._queue.renew(entry.lease):
                self._supply.held[entry.token] = entry.lease
            else:
                self._discard(entry)
        self._trained.clear()
        self._queue.release(
            self._start.holder, list(self._supply.held)
        )  # a claim may never have been written down
        return [entry for entry in entries[self._next :] if entry.status != "discarded"]

    def _of(self, entry: Round, done: int) -> Generator[Batch, None, None]:
        job, account = self._job, entry.account
        dropped = "".join(f", {count:,} {reason}" for reason, count in account.dropped.items())
        log.info(f"Round {entry.number + 1}: {account.kept:,} of {account.read:,} records kept{dropped}.")
        if account.kept:
            manifest = manifest_path(self._store, entry.manifest)
            turn = Turn(str(manifest), entry.seed(job.seed), self._start.first_step)
            self._loader = self._ranks.broadcast(turn).loader(job, self._ranks)
            yield from turn.numbered(self._loader, done)

    def _settle(self, unsaved: list[Round], save: Callable[[], None] | None) -> None:
        if save:
            if not all(map(self._holds, unsaved)):
                raise LeaseLostError("A lease ran out before its round was saved. Raise `lease_seconds`.")
            self._ranks.broadcast(SAVE)
            save()
        while unsaved:
            entry = unsaved.pop(0)
            self._end(entry, self._trained.pop(entry.number))

    def _holds(self, entry: Round) -> bool:
        """One that is acknowledged is replayed where the checkpoint that held it was damaged."""
        return entry.status == "acknowledged" or self._queue.renew(entry.lease)

    def _discard(self, entry: Round) -> None:
        log.warning(
            "Round %d is discarded: its lease ran out, and others took records of it.", entry.number + 1
        )
        self._end(entry, None)

    def _end(self, entry: Round, step: int | None) -> None:
        """With a step the round is acknowledged, and without one it is given back."""
        if step is not None:
            self._queue.acknowledge(entry.lease, step)
        entry.status, entry.last_step = "discarded" if step is None else "acknowledged", step
        self._journal.write(entry)
        if step is None:
            self._queue.requeue(entry.lease)
        self._supply.forget(entry.token)

    def _announce(self, done: int) -> None:
        weights = None
        if self._queue.settings.follow:
            # After a discarded round the same step has other weights, so the round is in the name too.
            weights = self._run / "weights" / f"step-{done:08d}-round-{self._next}"
            if not weights.exists():
                with write_folder(weights) as draft:
                    self._publish(draft)
        self._queue.publish(self._start.first_step + done, weights)
        others = sorted(set(sorted_glob(self._run, "weights/step-*")) - {weights}, key=modified_time)
        for old in others[: 1 - _KEPT_WEIGHTS]:  # a sampler may be loading a recent one
            remove_folder(old)

    def _finished(self, done: int) -> bool:
        return self.steps is not None and done >= self.steps
