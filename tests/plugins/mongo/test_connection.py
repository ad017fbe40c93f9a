import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from pymongo.errors import AutoReconnect

from headrace.errors import HeadraceError
from headrace.plugins.mongo.connection import Connection
from headrace.plugins.mongo.settings import MongoSettings


@pytest.fixture
def connection(mongod, database):
    with closing(Connection(f"{mongod.uri}/{database.name}", MongoSettings())) as connection:
        yield connection


def fail(database):
    raise AutoReconnect


def test_a_server_that_has_never_answered_gets_one_attempt(connection):
    with pytest.raises(HeadraceError, match=r"does not answer \(AutoReconnect\)"):
        connection.run(fail)


def test_closing_interrupts_the_wait_between_attempts(connection, monkeypatch):
    is_waiting = threading.Event()
    monkeypatch.setattr("headrace.plugins.mongo.connection._BACKOFF", lambda _: is_waiting.set() or 60)
    connection.run(lambda database: database.command("ping"))
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(connection.run, fail)
        assert is_waiting.wait(30)
        connection.close()
        with pytest.raises(HeadraceError, match="is closed"):
            result.result(timeout=30)
