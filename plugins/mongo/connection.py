"""A connection to a MongoDB database that retries operations during an outage."""

import logging
import threading
import time
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import pymongo
import tenacity
from bson.errors import BSONError
from pymongo.database import Database
from pymongo.errors import ConfigurationError, ConnectionFailure, InvalidName, OperationFailure, PyMongoError

from headrace.errors import HeadraceError, JobError
from headrace.plugins.mongo.address import resolve_uri
from headrace.plugins.mongo.settings import MongoSettings
from headrace.strings.urls import redact

T = TypeVar("T")

log = logging.getLogger(__name__)

_SERVER_SELECTION_SECONDS = 5
_SOCKET_TIMEOUT_SECONDS = 300
_BACKOFF = tenacity.wait_exponential(multiplier=0.2, max=5)
# The server is stopping, starting or stepping down, or has lost a cursor while doing so.
_TRANSIENT_CODES = {6, 7, 43, 89, 91, 175, 189, 237, 262, 9001, 10107, 11600, 11601, 11602, 13435, 13436}


class Connection:
    """A database that is connected to on first use. Messages name it by `redacted_path`."""

    def __init__(self, path: str, settings: MongoSettings) -> None:
        self.redacted_path = redact(path)
        self._path = path
        self._settings = settings
        self._closed = threading.Event()
        self._has_answered = False

    def run(self, operation: Callable[[Database[Any]], T]) -> T:
        """Call `operation` with the database, and return its result. The operation must be idempotent.

        Transient errors are retried for `reconnect_seconds`, counted from the first, or until `close` is
        called. A server that has never answered gets only one attempt.
        """
        deadline: float | None = None

        def should_stop(_: tenacity.RetryCallState) -> bool:
            nonlocal deadline
            if not self._has_answered:
                return True
            if deadline is None:
                seconds = self._settings.reconnect_seconds
                deadline = time.monotonic() + seconds
                log.warning("%s does not answer. Trying again for %g s.", self.redacted_path, seconds)
            return time.monotonic() > deadline

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=should_stop,
            wait=_BACKOFF,
            sleep=tenacity.sleep_using_event(self._closed),
            reraise=True,
        )
        try:
            return retrying(lambda: self._attempt(operation))
        except (InvalidName, BSONError) as error:
            raise JobError(f"{self.redacted_path}: {error}.") from None
        except (ConnectionFailure, OperationFailure) as error:
            if isinstance(error, OperationFailure) and not _is_transient(error):
                cause = (error.details or {}).get("errmsg") or type(error).__name__
                raise JobError(f"{self.redacted_path}: MongoDB refuses: {cause}") from None
            raise HeadraceError(f"{self.redacted_path} does not answer ({type(error).__name__}).") from None

    def close(self) -> None:
        """Close the client, and make any `run` that is waiting to retry fail at once. Safe to call twice."""
        was_open = not self._closed.is_set()  # pymongo can fail on a second close
        self._closed.set()
        if was_open and "_database" in vars(self):
            self._database.client.close()

    def _attempt(self, operation: Callable[[Database[Any]], T]) -> T:
        if self._closed.is_set():
            raise HeadraceError(f"The connection to {self.redacted_path} is closed.")
        result = operation(self._database)
        self._has_answered = True
        return result

    @cached_property
    def _database(self) -> Database[Any]:
        """The database that the settings or the URI name, on a client that is created on first access."""
        selection_seconds = min(_SERVER_SELECTION_SECONDS, self._settings.reconnect_seconds)
        try:
            with warnings.catch_warnings(action="ignore"):  # pymongo's messages can quote a part of the URI
                client: pymongo.MongoClient[Any] = pymongo.MongoClient(
                    resolve_uri(self._path),
                    serverSelectionTimeoutMS=1000 * selection_seconds,
                    socketTimeoutMS=1000 * _SOCKET_TIMEOUT_SECONDS,
                    journal=True,  # a lease or an acknowledgement must outlive a crash of the server
                    datetime_conversion="DATETIME_AUTO",
                )
        except (PyMongoError, ValueError) as error:
            raise JobError(
                f"{self.redacted_path}: its URI cannot be used ({type(error).__name__}). Write it as "
                "mongodb://USER:PASSWORD@HOST/DATABASE, with any of :/?#@% in the password percent-encoded."
            ) from None
        try:
            return (
                client[self._settings.database] if self._settings.database else client.get_default_database()
            )
        except ConfigurationError:
            client.close()
            raise JobError(
                f"{self.redacted_path} names no database. End the URI in /NAME, or set `database`."
            ) from None


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, OperationFailure):
        return error.code in _TRANSIENT_CODES
    return isinstance(error, ConnectionFailure)
