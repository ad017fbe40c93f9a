"""Runs `llama-server` on a GGUF file, on a Unix socket that only this user can reach."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from headrace.errors import HeadraceError, JobError
from headrace.parallel.machine import available_cores
from headrace.parallel.watchdog import watched_command

_TIMEOUT_SECONDS = 1800
"""For loading, and for one request. A large model on a few cores is slow."""

Post = Callable[[str, dict[str, Any]], Any]
"""Sends JSON to a path of the server, and returns its answer."""


@contextmanager
def run_llama_server(file: Path, context_length: int) -> Iterator[Post]:
    """Serve the file until the block ends, or this process does."""
    with tempfile.TemporaryDirectory() as folder:
        socket, log_file = f"{folder}/llama.sock", Path(folder, "log")
        command = [
            *watched_command("headrace.parallel.program", grace_seconds=None, to_group=True),
            *("llama-server", "--model", str(file), "--host", socket),
            *("--offline", "--jinja", "--parallel", "1"),
            *("--ctx-size", str(context_length), "--threads", str(available_cores()), "--cache-ram", "0"),
        ]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        transport = httpx.HTTPTransport(uds=socket)
        with (
            log_file.open("w") as output,
            subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            ) as process,
            httpx.Client(
                base_url="http://llama", transport=transport, timeout=_TIMEOUT_SECONDS, trust_env=False
            ) as client,
        ):
            _wait_until_up(client, process, log_file)

            def post(path: str, body: dict[str, Any]) -> Any:
                response = client.post(path, json=body)
                if not response.is_success:
                    raise JobError(f"llama-server refuses a held-out prompt: {response.text[:500]}")
                return response.json()

            yield post


def _wait_until_up(client: httpx.Client, process: "subprocess.Popen[bytes]", log_file: Path) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return
        time.sleep(0.05)
    lines = log_file.read_text(errors="replace").splitlines()
    errors = [line for line in lines if "error" in line.lower()] or lines[-3:]
    raise HeadraceError(f"llama-server did not load the converted model: {' '.join(errors[:3])}")
