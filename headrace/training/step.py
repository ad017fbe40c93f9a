"""Takes one training step, and repeats it if it runs out of memory or overflows fp16."""

import gc
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from headrace.errors import JobError, PassTooLargeError
from headrace.models.lifetime import release_memory
from headrace.models.passes import is_out_of_memory
from headrace.models.precision import device_memory
from headrace.plans.batch import Batch
from headrace.plugin.learner import Learner, Setup
from headrace.store.paths import StorePath, write_file
from headrace.store.versions import Versioned, read_versioned
from headrace.training.optimizer import Optimizer, accumulate_gradients

log = logging.getLogger(__name__)

_ADVICE = "`headrace plan` shows the settings that fit. Also check whether another process takes the memory."


class ShrunkPasses(Versioned):
    """The content of a run's passes.json, which it writes when it runs out of memory."""

    planned: list[int | None]
    """The device's memory, the ranks, and the limits that were planned. With others, the file is ignored."""
    tokens: int
    checkpoint_above: int | None


class Stepper:
    """Takes the steps of the run in `folder`. It begins with the passes that the run last shrank to."""

    def __init__(
        self, setup: Setup, learner: Learner, optimizer: Optimizer, seed: int, folder: StorePath
    ) -> None:
        self._ranks, self._passes = setup.ranks, setup.passes
        self._learner, self._optimizer, self._seed = learner, optimizer, seed
        self._file = folder / "passes.json"
        passes = self._passes
        self._planned = [
            device_memory(setup.device.type),
            setup.ranks.size,
            passes.tokens,
            passes.checkpoint_above,
        ]
        with suppress(FileNotFoundError):
            saved = read_versioned(self._file, ShrunkPasses, cure="Remove it.")
            if saved.planned == self._planned:
                passes.tokens, passes.is_shrunk = saved.tokens, True
                passes.checkpoint_above = saved.checkpoint_above if passes.may_checkpoint else None

    def take_step(self, batch: Batch, step: int) -> dict[str, float]:
        """Update the weights for `step`, counted from 0, and return its metrics. This is a collective."""
        self._learner.module.train()
        while True:
            if (metrics := self._accumulate(batch, step)) is None:
                continue
            metrics |= self._optimizer.step(step)
            has_overflowed = math.isfinite(metrics["loss"]) and not math.isfinite(metrics["grad_norm"])
            if not (has_overflowed and self._optimizer.lower_loss_scale()):
                return metrics

    def _accumulate(self, batch: Batch, step: int) -> dict[str, float] | None:
        """Compute the step's gradient. If memory runs out, shrink the passes and return None."""
        try:
            scale = self._optimizer.loss_scale or 1.0
            return accumulate_gradients(self._learner, batch, self._seed, self._ranks, scale)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        passes = self._passes
        self._learner.module.zero_grad()
        gc.collect()
        release_memory()
        if not passes.shrink():
            raise JobError(f"Step {step + 1} does not fit in memory, even in the smallest passes. {_ADVICE}")
        saved = ShrunkPasses(self._planned, passes.tokens, passes.checkpoint_above)
        write_file(self._file, msgspec.json.encode(saved))
        message = f"Step {step + 1} has run out of memory, and is repeated in {passes}."
        if self._ranks.size > 1:  # the others may be waiting in a collective
            raise PassTooLargeError(message)
        log.warning("%s", message)
        return None


@contextmanager
def explain_out_of_memory(work: str) -> Iterator[None]:
    """Turn a lack of memory, which another attempt would meet too, into a `JobError` about `work`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise JobError(f"{work} does not fit in memory. {_ADVICE}") from None
