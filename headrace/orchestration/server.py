"""Provides the Prefect server for a command: the configured one, or else a private one on loopback."""

import logging
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.events.worker import EventsWorker
from prefect.exceptions import ObjectNotFound
from prefect.logging.handlers import APILogWorker
from prefect.settings import get_current_settings, temporary_settings

from headrace.errors import HeadraceError, JobError
from headrace.orchestration.task_runs import collect_task_runs
from headrace.parallel.watchdog import watched_command
from headrace.store.paths import hold_lock
from headrace.strings.urls import has_secret, redact

log = logging.getLogger(__name__)

_DEFAULT_PORT = 4200
_START_SECONDS = 300
_RECORD_SECONDS = 60
_STOP_SECONDS = 10


@contextmanager
def prefect_server(meanwhile: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Make sure that a Prefect server answers for the duration of the block.

    `meanwhile` is called before the block, while a private server starts.
    """
    settings = get_current_settings()
    if settings.api.url:
        if error := _check_health():
            raise HeadraceError(
                f"The Prefect server at {redact(settings.api.url)} does not answer ({error}). "
                "Start it, unset PREFECT_API_URL to get a private one, or pass --direct."
            )
        meanwhile()
        yield
        return
    log.info("Starting a private Prefect server. --direct runs without one.")
    with private_server(settings.home, meanwhile=meanwhile), collect_task_runs() as task_runs:
        try:
            yield
        finally:
            wait_until_recorded(task_runs)


@contextmanager
def private_server(
    home: Path,
    port: int | None = None,
    *,
    with_services: bool = False,
    meanwhile: Callable[[], None] = lambda: None,
) -> Iterator[str]:
    """Run a server on loopback, point this process at it, and yield its API URL.

    Its database in `home` outlives it. Only `headrace serve` asks for the UI, the scheduler and the
    automations, so that two servers on one database never both act on a schedule.
    """
    if port and _is_listening(port):
        raise HeadraceError(
            f"The port {port} is taken. Choose another, or set PREFECT_API_URL to use that server."
        )
    port = port or (_DEFAULT_PORT if with_services and not _is_listening(_DEFAULT_PORT) else free_port())
    url = f"http://127.0.0.1:{port}/api"
    database, memo = home / "headrace.db", home / "headrace-memo.toml"
    environment = os.environ | {
        "PREFECT_API_URL": url,
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{database}",
        "PREFECT_SERVER_MEMO_STORE_PATH": str(memo),
        **{
            f"PREFECT_SERVER_{name}_ENABLED": str(with_services)
            for name in ("UI", "SERVICES_SCHEDULER", "SERVICES_TRIGGERS")
        },
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "headrace-ui"),
    }
    command = watched_command("prefect", grace_seconds=_STOP_SECONDS)
    command += ["server", "start", "--host", "127.0.0.1", "--port", str(port)]
    log_file = home / "headrace-server.log"
    process = None
    try:
        with temporary_settings({"api.url": url}):
            with hold_lock(home / "headrace.lock"), log_file.open("w") as output:  # one migration at a time
                is_new_database = not database.exists()
                # In a session of its own, the server survives Ctrl-C until it has recorded the run's end.
                process = subprocess.Popen(
                    command,
                    env=environment,
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
                try:
                    meanwhile()
                    _wait_until_up(process, port, log_file)
                except BaseException:
                    if is_new_database:  # its tables may be half made, and it holds nothing yet
                        process.kill()
                        process.wait()
                        for path in (*home.glob(f"{database.name}*"), memo):
                            path.unlink(missing_ok=True)
                    raise
            yield url
    finally:
        if process:
            process.communicate()


def _wait_until_up(process: "subprocess.Popen[bytes]", port: int, log_file: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not _is_listening(port) or _check_health():
        if process.poll() is not None or time.monotonic() > deadline:
            raise HeadraceError(f"The private Prefect server did not start. See {log_file}.")
        time.sleep(0.1)


def refuse_passwords(overrides: list[str]) -> None:
    """Raise `JobError` if an override holds a secret, since Prefect stores flow parameters in plain text."""
    if any(map(has_secret, overrides)):
        raise JobError(
            "--set: Prefect stores these values in plain text, and one holds a secret. Put the address in "
            "the job file, or use mongodb+env://VARIABLE or mongodb+secret://BLOCK."
        )


def free_port() -> int:
    """Return a loopback port that is free now."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _check_health() -> Exception | None:
    """Return the error with which the configured server fails its health check, if it does."""
    with get_client(sync_client=True) as client:
        return client.api_healthcheck()


def wait_until_recorded(task_runs: Sequence[UUID] = ()) -> None:
    """Flush logs and events, and wait until the server has recorded the end of these task runs.

    Task runs reach the database as events, some seconds after they end, and would be lost if it stopped
    first.
    """
    APILogWorker.drain_all(timeout=_RECORD_SECONDS)
    EventsWorker.drain_all(timeout=_RECORD_SECONDS)
    pending, deadline = list(task_runs), time.monotonic() + _RECORD_SECONDS
    with get_client(sync_client=True) as client:
        while pending and time.monotonic() < deadline:
            with suppress(ObjectNotFound):
                state = client.read_task_run(pending[-1]).state
                if state and state.is_final():
                    pending.pop()
                    continue
            time.sleep(0.2)
    if pending:
        log.warning(
            "The Prefect server did not record %d task runs, so the UI will not show them. "
            "The job's results are complete.",
            len(pending),
        )
