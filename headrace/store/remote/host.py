"""Requests to the host of an object store, retried with exponential backoff during an outage.

`fsspec` and `tenacity` are imported on first use, so that a command on a local store does not pay for them.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar

from headrace.errors import HeadraceError, JobError
from headrace.strings.urls import scheme

if TYPE_CHECKING:
    from tenacity import RetryCallState

T = TypeVar("T")

log = logging.getLogger(__name__)

_MAX_OUTAGE_SECONDS = 120.0
_MAX_FIRST_CONTACT_SECONDS = 15.0
"""The limit for a host that has never answered, whose address is more likely wrong than down."""
_MIN_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 4.0

Action = Literal["read", "write", "delete"]
"""The permission that a request needs, for the message if it is refused."""


@dataclass
class Host:
    """What this process has seen of one host. All threads share it, so an outage is logged only once."""

    name: str
    """The scheme and the first part of an address, such as `s3://bucket`."""
    has_answered: bool = False
    """Whether any request has succeeded."""
    is_down: bool = False
    """Whether an outage has been logged, and its end has not."""

    def request(self, address: str, operation: Callable[[Any, str], T], action: Action) -> T:
        """Return `operation(file_system, path)` for an address on this host, and wait out an outage.

        A missing file raises `FileNotFoundError`, refused access or bad settings raise `JobError`, and an
        outage that lasts too long raises `HeadraceError`.
        """
        file_system = _open_file_system(self.name, os.getpid())

        from fsspec.core import strip_protocol
        from tenacity import Retrying, retry_if_exception_type, wait_exponential

        def attempt() -> T:
            try:
                return operation(file_system, strip_protocol(address))
            except (FileNotFoundError, NotADirectoryError, MemoryError):
                raise
            except Exception as error:
                raise self._classify(error, action) from None

        def give_up(state: "RetryCallState") -> NoReturn:
            raise HeadraceError(f"Cannot reach {address}: {_last_error(state)}") from None

        result = Retrying(
            retry=retry_if_exception_type(_TransientError),
            wait=wait_exponential(multiplier=_MIN_BACKOFF_SECONDS, max=_MAX_BACKOFF_SECONDS),
            stop=self._is_out_of_time,
            before_sleep=self._log_outage,
            retry_error_callback=give_up,
        )(attempt)
        self.has_answered = True
        if self.is_down:
            self.is_down = False
            log.info("%s answers again.", self.name)
        return result

    def _classify(self, error: Exception, action: Action) -> Exception:
        """Return a `JobError` for a failure that waiting cannot fix, and otherwise a `_TransientError`."""
        cause = str(error).rstrip(".") or type(error).__name__
        if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
            return JobError(
                f"{self.name} refuses access: {cause}. Check the bucket's name, and that the credentials "
                f"may {action} there."
            )
        if isinstance(error, ValueError) and not self.has_answered:  # a malformed endpoint, for example
            return JobError(f"Cannot open {self.name}: {cause}. Check its settings in the environment.")
        return _TransientError(cause)

    def _is_out_of_time(self, state: "RetryCallState") -> bool:
        # The limit is chosen anew after each attempt, since another thread may have got an answer.
        max_seconds = _MAX_OUTAGE_SECONDS if self.has_answered else _MAX_FIRST_CONTACT_SECONDS
        return (state.seconds_since_start or 0.0) >= max_seconds

    def _log_outage(self, state: "RetryCallState") -> None:
        if not self.is_down:
            self.is_down = True
            log.warning("%s does not answer, and is tried again: %s", self.name, _last_error(state))


_hosts: dict[str, Host] = {}


def get_host(address: str) -> Host:
    """Return this process's `Host` for an address."""
    name = "/".join(address.split("/")[:3])
    return _hosts.setdefault(name, Host(name))  # unlike `functools.cache`, this gives all threads one object


class _TransientError(Exception):
    """A request failed in a way that a retry may fix. The message is the cause."""


def _last_error(state: "RetryCallState") -> str:
    assert state.outcome is not None
    return str(state.outcome.exception())


@cache
def _open_file_system(host: str, _pid: int) -> Any:
    """Return a host's `fsspec` file system. `_pid` is in the cache key, since a fork breaks connections."""
    import fsspec

    try:
        return fsspec.url_to_fs(host, use_listings_cache=False, skip_instance_cache=True)[0]
    except ImportError as error:
        hint = "Install Headrace with its `s3` extra" if scheme(host) == "s3" else error
        raise JobError(f"{host} needs a package that is not installed. {hint}.") from None
    except (ValueError, TypeError) as error:
        raise JobError(f"{host} is no address that `fsspec` can open: {error}.") from None
