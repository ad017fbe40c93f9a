"""The training loop, which all kinds and objectives share."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import closing, nullcontext

from headrace.errors import DivergedError
from headrace.job import Job
from headrace.plugin.learner import Learner, Setup
from headrace.scores import Metrics
from headrace.store.paths import StorePath, write_file
from headrace.training.checkpoints import Checkpoints
from headrace.training.feed import Feed
from headrace.training.optimizer import Optimizer
from headrace.training.selection import Selection
from headrace.training.step import Stepper
from headrace.training.tracking import MetricsLogger

log = logging.getLogger(__name__)

_MAX_ORIGINS_IN_MESSAGE = 10
_DEFAULT_VALIDATIONS = 10


def fit(
    job: Job,
    setup: Setup,
    learner: Learner,
    feed: Feed,
    folder: StorePath,
    evaluate: Callable[[StorePath], Metrics],
) -> int:
    """Train until `feed` ends, resuming from the run's newest checkpoint, and return the model's steps.

    Every rank calls this, with the run's `folder`, and every `eval_every` steps calls `evaluate` with a
    folder for the results. With `keep: best` the learner ends with the best step's weights. Only rank 0 logs
    metrics. Raise `DivergedError` on all ranks if the loss or the gradient norm is not finite.
    """
    execution, ranks = job.execution, setup.ranks
    total_steps = feed.steps
    optimizer = Optimizer(learner.module, setup.training, total_steps)
    stepper = Stepper(setup, learner, optimizer, job.seed, folder)
    log.info("Computing in %s, in %s.", setup.training.precision, setup.passes)
    selection, validates = Selection(job), job.training.validates
    eval_every = execution.eval_every
    if validates and total_steps and not eval_every:
        eval_every = math.ceil(total_steps / _DEFAULT_VALIDATIONS)
    checkpoints = Checkpoints(
        folder / "checkpoints", learner.module, optimizer, feed, ranks, selection, setup.store.scratch
    )
    learner.prepare_run(feed.preview())
    step = checkpoints.restore()  # the number of steps taken so far
    if step:
        log.info("Continuing after step %d%s.", step, f" of {total_steps}" if total_steps else "")
    logger = MetricsLogger(job, setup, folder, step, total_steps) if ranks.is_main else None
    wait_start = time.monotonic()
    best_saved_step = None

    def save_checkpoint() -> None:
        nonlocal wait_start
        if step == best_saved_step:
            return
        save_start = time.monotonic()
        if logger:
            logger.flush()
        checkpoints.save(step, job.seed, execution.keep_checkpoints)
        wait_start += time.monotonic() - save_start  # saving does not count as waiting for data

    with (
        closing(logger) if logger else nullcontext(),
        closing(feed.batches(step, save_checkpoint)) as batches,
    ):
        for batch in batches:
            step_start = time.monotonic()
            metrics = stepper.take_step(batch, step)
            step += 1
            if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                error = (
                    _report_divergence(step, feed.origins(), folder, setup)
                    if ranks.is_main
                    else DivergedError()
                )
                raise ranks.broadcast(error)
            if logger:
                logger.log_step(step, metrics, time.monotonic() - step_start, step_start - wait_start)
            # A task of its own evaluates the final model on the held-out split.
            if validates if step == total_steps else eval_every and step % eval_every == 0:
                scores = evaluate(folder / "evaluations" / f"step-{step:08d}")
                if logger:
                    logger.log_evaluation(
                        step, "validation" if setup.manifest.validation else "held_out", scores
                    )
                if validates and selection.record(step, scores) and selection.kept_step:
                    save_checkpoint()
                    best_saved_step = step
                if selection.has_run_out_of_patience and step != total_steps:
                    log.info("Stopping early: no new best in %d evaluations.", job.training.patience)
                    break
            wait_start = time.monotonic()
    if selection.kept_step in (None, step):
        return step
    assert selection.kept_step is not None
    log.info(
        "Keeping step %d, which has the best %s on the validation split.",
        selection.kept_step,
        job.main_metric,
    )
    checkpoints.restore_weights(selection.kept_step)
    return selection.kept_step


def _report_divergence(step: int, origins: list[str], folder: StorePath, setup: Setup) -> DivergedError:
    """List the step's records in `diverged.txt`, and return an error that names the first of them."""
    path = folder / "diverged.txt"
    write_file(path, "".join(f"{origin}\n" for origin in origins).encode())
    num_omitted = len(origins) - _MAX_ORIGINS_IN_MESSAGE
    more = f", and {num_omitted:,} more in {path}" if num_omitted > 0 else ""
    cure = "Lower `lr`" + ", use a precision with a wider range than fp16" * (
        setup.training.precision == "fp16"
    )
    return DivergedError(
        f"Training diverged at step {step}: its loss or gradient is not finite. {cure}, or look at its "
        f"records: {', '.join(origins[:_MAX_ORIGINS_IN_MESSAGE])}{more}."
    )
