"""Headrace's exceptions. A task that fails with any other exception is retried, since it may be transient."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from headrace.strings.references import conceal
from headrace.strings.urls import strip_passwords


class HeadraceError(Exception):
    """An expected failure, whose message is shown without a traceback and without secrets."""

    retry = True
    """Whether a task that fails with this error is run again."""
    exit_code = 1
    """The exit status of a command that ends with this error."""

    def __str__(self) -> str:
        return strip_passwords(conceal(super().__str__()))

    def __repr__(self) -> str:  # Prefect logs this
        return f"{type(self).__name__}({str(self)!r})"


class JobError(HeadraceError):
    """A mistake in the job or its data, which only the user can fix. Import it as `headrace.JobError`.

    Raising it ends the job: the task is not retried, the message is printed without a traceback, and the
    command exits with status 2. So the message should say what is wrong, where, and what to do:

        raise JobError(f"train.margin is {margin}, but must be below 1. Lower it.")

    A plugin may raise it from any method. To leave out only one record, raise `Drop` or `Invalid` instead.
    `headrace.load` and `Loader.load_state_dict` raise it too.

    The class and its message argument are stable. `retry` and `exit_code` are the engine's, and may change.
    """

    retry = False
    exit_code = 2


class DivergedError(JobError):
    """The loss or the gradient is no longer finite, so training cannot go on with this data and settings."""


class TokenizerMismatchError(JobError):
    """The model's vocabulary gives the token ids in the shards another meaning."""


class DamagedFileError(JobError):
    """A stored file that is no cache, such as a model or a run's record, is not as it was written."""


class CorruptFileError(HeadraceError):
    """A stored file is missing, or does not match its digest.

    The task is not retried, because only an earlier step can build the file again.
    """

    retry = False


class LeaseLostError(HeadraceError):
    """A run lost its lease on a queue's records after training on them, so it must reload its checkpoint."""


class PassTooLargeError(HeadraceError):
    """A rank has run out of memory and has chosen smaller passes, with which the ranks must start again."""


class BusyError(HeadraceError):
    """Another process holds the lock for this work."""

    retry = False


class TimeLimitError(HeadraceError):
    """A run has reached the job's `time_limit`."""

    retry = False


@contextmanager
def conceal_errors() -> Iterator[None]:
    """Replace an error whose traceback holds the value of a reference, before Prefect or Python shows it."""
    try:
        yield
    except Exception as error:
        trace = "".join(traceback.format_exception(error))
        if isinstance(error, HeadraceError) or conceal(trace) == trace:
            raise
        logging.getLogger(__name__).warning("%s", conceal(trace))
        raise HeadraceError(conceal(f"{type(error).__name__}: {error}")) from None


class Drop(Exception):
    """Leaves out one record that is well-formed but unwanted, and lets the job go on.

        raise Drop("too long", f"{length} tokens")

    Raise it from `Converter.convert`, an augmenter, `Kind.parse` or `Kind.convert`. Methods that handle many
    records at once pass it as a value: `Source.read` yields it, and `Kind.tokenize` puts it into
    `Tokenized.drops`.

    The record is counted under `reason`, and is listed with its origin in the manifest's `.drops.jsonl`
    file. If the record has other variants or samples that remain, it is kept and the loss is counted as a
    note. Drops do not count towards `max_invalid`, but a source that has no record left fails the job.

    The class, its constructor, `reason` and `detail` are stable.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        """A short phrase to count by, which must be the same for all records that are dropped alike."""
        self.detail = detail
        """What is particular to this record, such as a length or a field's name. It is saved and shown."""


class Invalid(Drop):
    """Leaves out one record that cannot be parsed or fails validation.

        raise Invalid("missing field", "there is no `text`")

    It is used and counted as a `Drop` is, and also counts towards the source's `max_invalid`. The job fails
    if a source's invalid records exceed both five and that fraction, or if there is any and the fraction is
    0. Below that limit, a warning lists the first few.

    The class, its constructor, `reason` and `detail` are stable.
    """
