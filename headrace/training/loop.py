"""The training loop, for every kind."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import closing, nullcontext

from headrace.errors import DivergedError
from headrace.job import Job
from headrace.parallel.fsdp import unshard
from headrace.plugin.learner import Learner, Setup
from headrace.scores import Metrics
from headrace.store.paths import StorePath, write_file
from headrace.training.checkpoints import Checkpoints
from headrace.training.feed import Feed
from headrace.training.optimizer import Optimizer, accumulate
from headrace.training.tracking import Tracking

log = logging.getLogger(__name__)

_NAMED = 10


def fit(
    job: Job,
    setup: Setup,
    learner: Learner,
    feed: Feed,
    folder: StorePath,
    score: Callable[[StorePath], Metrics],
) -> int:
    """Takes the steps that the newest checkpoint in `folder` has not taken, and returns the number of all."""
    execution, steps, ranks = job.execution, feed.steps, setup.ranks
    optimizer = Optimizer(learner.module, job.training, steps)
    checkpoints = Checkpoints(folder / "checkpoints", learner.module, optimizer, feed, ranks)
    done = checkpoints.restore()
    if done:
        log.info("Continuing after step %d%s.", done, f" of {steps}" if steps else "")
    tracking = Tracking(job, setup, folder, done, steps) if ranks.is_main else None
    idle_since = time.monotonic()

    def save() -> None:
        nonlocal idle_since
        started = time.monotonic()
        if tracking:
            tracking.flush()
        checkpoints.save(done, job.seed, execution.keep_checkpoints)
        idle_since += time.monotonic() - started

    with closing(tracking) if tracking else nullcontext(), closing(feed.batches(done, save)) as batches:
        for batch in batches:
            started = time.monotonic()
            learner.module.train()
            metrics = accumulate(learner, batch, job.seed, ranks) | optimizer.step(done)
            done += 1
            if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                raise ranks.broadcast(
                    _diverged(done, feed.origins(), folder) if ranks.is_main else DivergedError()
                )
            if tracking:
                tracking.step(done, metrics, time.monotonic() - started, started - idle_since)
            if execution.eval_every and done % execution.eval_every == 0 and done != steps:
                with unshard(learner.module):
                    if tracking:
                        tracking.evaluation(done, score(folder / "evaluations" / f"step-{done:08d}"))
            idle_since = time.monotonic()
    return done


def _diverged(step: int, origins: list[str], folder: StorePath) -> DivergedError:
    listed = folder / "diverged.txt"
    write_file(listed, "".join(f"{origin}\n" for origin in origins).encode())
    more = f", and {len(origins) - _NAMED:,} more in {listed}" if len(origins) > _NAMED else ""
    return DivergedError(
        f"Training diverged at step {step}: its loss or gradient is not finite. Lower `lr`, or look at its "
        f"records: {', '.join(origins[:_NAMED])}{more}."
    )
