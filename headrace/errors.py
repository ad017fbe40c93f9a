"""The faults that Headrace tells apart. Any other exception is taken for a passing one, and retried."""

from headrace.strings.urls import strip_passwords


class HeadraceError(Exception):
    """A fault whose message says all there is to say, so it is shown without a traceback."""

    retry = True
    exit_code = 1

    def __str__(self) -> str:
        return strip_passwords(super().__str__())


class JobError(HeadraceError):
    """A fault in the job or its data. The message names the place, the cause and what to do."""

    retry = False
    exit_code = 2


class DivergedError(JobError):
    """Training cannot go on with this data and these settings."""


class TokenizerMismatchError(JobError):
    """The shards' ids mean something else to this model."""


class CorruptFileError(HeadraceError):
    """A stored file is missing, or does not match its digest. Only an earlier step can build it again."""

    retry = False


class LeaseLostError(HeadraceError):
    """The weights in memory hold a round that is no longer this run's, so they are given up."""


class BusyError(HeadraceError):
    """Another process is doing this work."""

    retry = False


class Drop(Exception):
    """Leaves one well-formed record out. It is counted under `reason` and saved with its origin."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


class Invalid(Drop):
    """Leaves out a record that is unparsable or fails validation. These count towards `max_invalid`."""
