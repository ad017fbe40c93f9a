"""Runs the command as a user would, with a web server on loopback, and reads its results."""

import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np

EXAMPLES = Path(__file__).parent.parent / "examples"


def headrace(*arguments: object) -> Any:
    """The command's report. Its log goes to the terminal."""
    command = [sys.executable, "-m", "headrace", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def logged(report: Any) -> list[dict[str, Any]]:
    return lines(Path(report["model"]).with_name("metrics.jsonl"))


def training_minutes(report: Any) -> float:
    return sum(step["tokens"] / step["tokens_per_second"] for step in logged(report) if "tokens" in step) / 60


def interval(differences: list[float]) -> list[float]:
    """The 95% bootstrap interval of their mean."""
    means = np.random.default_rng(0).choice(differences, (10_000, len(differences))).mean(1)
    return np.quantile(means, [0.025, 0.975]).tolist()
