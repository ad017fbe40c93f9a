"""A database, and the patience to outlast its outages."""

import logging
import threading
import time
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import pymongo
from bson.errors import BSONError
from pymongo.database import Database
from pymongo.errors import ConfigurationError, ConnectionFailure, InvalidName, OperationFailure, PyMongoError

from headrace.errors import HeadraceError, JobError
from headrace.plugins.mongo.address import uri_of
from headrace.plugins.mongo.settings import MongoSettings
from headrace.strings.urls import redact

T = TypeVar("T")

log = logging.getLogger(__name__)

_ATTEMPT_SECONDS = 5
_SILENT_SECONDS = 300
# The server is stopping, starting or stepping down, or has lost the cursor on the way.
_PASSING_CODES = {6, 7, 43, 89, 91, 175, 189, 237, 262, 9001, 10107, 11600, 11601, 11602, 13435, 13436}


class Connection:
    def __init__(self, path: str, settings: MongoSettings) -> None:
        self._path, self._settings, self.shown = path, settings, redact(path)
        self._closed = threading.Event()
        self._reached = False

    def do(self, work: Callable[[Database[Any]], T]) -> T:
        """`work` must be safe to repeat. A server that has never answered gets one try."""
        deadline, pause = None, 0.1
        while not self._closed.is_set():
            try:
                result = work(self._database)
                self._reached = True
                return result
            except (InvalidName, BSONError) as error:
                raise JobError(f"{self.shown}: {error}.") from None
            except (ConnectionFailure, OperationFailure) as error:
                if isinstance(error, OperationFailure) and error.code not in _PASSING_CODES:
                    cause = (error.details or {}).get("errmsg") or type(error).__name__
                    raise JobError(f"{self.shown}: MongoDB refuses: {cause}") from None
                if deadline is None and self._reached:
                    deadline = time.monotonic() + self._settings.reconnect_seconds
                    log.warning(
                        "%s does not answer. Trying again for %g s.",
                        self.shown,
                        self._settings.reconnect_seconds,
                    )
                if deadline is None or time.monotonic() > deadline:
                    raise HeadraceError(f"{self.shown} does not answer ({type(error).__name__}).") from None
            self._closed.wait(pause := min(2 * pause, 5))
        raise HeadraceError(f"The connection to {self.shown} is closed.")

    def close(self) -> None:
        was_open = not self._closed.is_set()  # pymongo can fail on a second close
        self._closed.set()
        if was_open and "_database" in vars(self):
            self._database.client.close()

    @cached_property
    def _database(self) -> Database[Any]:
        wait = min(_ATTEMPT_SECONDS, self._settings.reconnect_seconds)
        try:
            with warnings.catch_warnings(action="ignore"):  # pymongo's messages can quote a part of the URI
                client: pymongo.MongoClient[Any] = pymongo.MongoClient(
                    uri_of(self._path),
                    serverSelectionTimeoutMS=1000 * wait,
                    socketTimeoutMS=1000 * _SILENT_SECONDS,
                    journal=True,  # a lease or an acknowledgement must outlive a crash of the server
                    datetime_conversion="DATETIME_AUTO",
                )
        except (PyMongoError, ValueError) as error:
            raise JobError(
                f"{self.shown}: its URI cannot be used ({type(error).__name__}). Write it as "
                "mongodb://USER:PASSWORD@HOST/DATABASE, with any of :/?#@% in the password percent-encoded."
            ) from None
        try:
            return (
                client[self._settings.database] if self._settings.database else client.get_default_database()
            )
        except ConfigurationError:
            client.close()
            raise JobError(
                f"{self.shown} names no database. End the URI in /NAME, or set `database`."
            ) from None
