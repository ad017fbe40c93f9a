"""Runs each side of a comparison in a process of its own, in turns, and takes the medians."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.store.hashing import fingerprint

Figures = dict[str, Any]
RUNS = 3


@dataclass(frozen=True)
class Line:
    """A line of the table in the docs."""

    work: str
    peer: str
    ours: str
    result: str
    target: str
    met: bool

    def __str__(self) -> str:
        target = self.target if self.met else f"{self.target}, **missed**"
        return f"| {self.work} | {self.peer} | {self.ours} | {self.result} | {target} |"


def apart(module: str, *arguments: object) -> Figures:
    """What `serve` prints in that module, and the seconds of its whole process."""
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    start = time.perf_counter()
    command = [sys.executable, "-m", module, "--one", json.dumps(arguments, default=str)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise SystemExit(done.stderr[-4000:])
    figures = json.loads(done.stdout.splitlines()[-1]) | {"whole": time.perf_counter() - start}
    print(module, *arguments, figures, file=sys.stderr, flush=True)
    return figures


def serve(one: Callable[..., Figures], compare: Callable[..., Sequence[Line]]) -> None:
    """A benchmark's main program."""
    if sys.argv[1:2] == ["--one"]:
        print(f"\n{json.dumps(one(*json.loads(sys.argv[2])))}")
        return
    lines = compare(*sys.argv[1:])
    print(*lines, sep="\n")
    sys.exit(0 if all(line.met for line in lines) else "A target was missed.")


def medians(runs: Sequence[Figures]) -> Figures:
    return {key: statistics.median_low(run[key] for run in runs) for key in runs[0]}


def digest_of(samples: Iterable[Sequence[int]]) -> int:
    """Equal for the same samples in any order."""
    return sum(int.from_bytes(fingerprint(np.asarray(ids, np.int64).tobytes())[:6]) for ids in samples)
