"""Sends SIGKILL to the flow, a pool worker or the trainer at seeded random moments, and runs it again.

    python -m benchmarks.faults [MOMENTS [PREFECT_API_URL]]

Each run is a Prefect flow run, in a fork of this process, which has done the imports.
"""

import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

VICTIMS = ("flow", "worker", "trainer")
TRAIN = {"steps": 30, "rows_per_step": 4, "lr": 0.01, "checkpoint_every": 3, "device": "cpu"}


def start(arguments: list[str], log: Path) -> int:
    """In a session of its own, so that whatever it leaves behind can be found."""
    from headrace.cli.main import main

    if child := os.fork():
        return child
    os.setsid()
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    try:
        os._exit(main(arguments))
    finally:
        os._exit(1)


def in_session(leader: int) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            found += (
                [process]
                if os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE
                else []
            )
    return found


def workers(flow: int) -> list[psutil.Process]:
    """The children of its fork server."""
    with suppress(psutil.Error):
        return [worker for child in psutil.Process(flow).children() for worker in child.children()]
    return []


def is_present(victim: str, flow: int, store: Path) -> bool:
    if victim == "trainer":
        return any(store.glob("runs/*/metrics.jsonl")) and not any(store.glob("runs/*/model"))
    return bool(workers(flow)) if victim == "worker" else True


def run(
    arguments: list[str], store: Path, victim: str | None = None, delay: float = 0
) -> tuple[bool, int, dict[str, float]]:
    """Whether the victim was hit, the exit code, and for how long each victim was there."""
    flow, hit, seen = start([*arguments, "--store", str(store)], store.with_suffix(".log")), False, {}
    deadline = time.monotonic() + 240
    while not (ended := os.waitpid(flow, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(flow, signal.SIGKILL)
            raise SystemExit(f"The run hangs.\n{store.with_suffix('.log').read_text()[-3000:]}")
        for each in (each for each in VICTIMS if is_present(each, flow, store)):
            seen[each] = seen.get(each, (time.monotonic(),))[0], time.monotonic()
        if (
            victim in seen
            and not hit
            and time.monotonic() - seen[victim][0] >= delay
            and is_present(victim, flow, store)
        ):
            with suppress(IndexError, ProcessLookupError):
                os.kill(workers(flow)[0].pid if victim == "worker" else flow, signal.SIGKILL)
                hit = True
        time.sleep(0.05)
    deadline = time.monotonic() + 20
    while left := in_session(flow):
        if time.monotonic() > deadline:
            raise SystemExit(f"Orphans: {[each.cmdline() for each in left]}")
        time.sleep(0.05)
    return (
        hit,
        os.waitstatus_to_exitcode(ended[1]),
        {each: last - first for each, (first, last) in seen.items()},
    )


def result(store: Path) -> tuple[list[str], bytes]:
    """A manifest names its shards by their content, and reading them has verified that."""
    manifests = sorted(path.name for path in store.glob("manifests/*.json"))
    return manifests, (store / "jobs/job/current/model.safetensors").read_bytes()


def disturb(folder: Path, moments: int) -> None:
    import headrace.flows.pipeline
    import headrace.plugins.language.learner
    import headrace.training.builder  # noqa: F401
    from tests import tiny
    from tests.support import Project, sums

    if not (child := os.fork()):  # torch's threads would not survive the later forks
        tiny.save_model(folder / "model", tokenizer=tiny.small_tokenizer(), attention_dropout=0.2)
        os._exit(0)
    os.waitpid(child, 0)
    job = Project(folder, folder / "store", folder / "model")
    for number in range(4):  # blank lines make each file a part
        job.write(f"data/{number}.jsonl", sums(2500, 2500 * number))
        with (folder / f"data/{number}.jsonl").open("a") as file:
            file.write(" " * (1 << 20))
    job.job(sources=["data"], seq_len=128, holdout=0.005, gate={}, train=TRAIN)
    arguments = ["run", str(job.file), "--workers", "2"]
    _, code, spans = run(arguments, job.store)
    if code:
        raise SystemExit(job.store.with_suffix(".log").read_text())
    expected, chance = result(job.store), random.Random(0)

    for number in range(moments):
        victim, hit = VICTIMS[number % 3], False
        while not hit:  # a run can be quicker than the first was
            shutil.rmtree(job.store)
            delay = chance.random() * spans[victim]
            hit, code, _ = run(arguments, job.store, victim, delay)
        again = run(arguments, job.store)[1]
        print(f"{number + 1} {victim} after {delay:.2f} s: exit {code}, then {again}", flush=True)
        if again or (code and victim == "worker") or result(job.store) != expected:
            raise SystemExit(
                f"The result differs, or a run failed.\n{job.store.with_suffix('.log').read_text()[-3000:]}"
            )
    print(f"All {moments} gave the same manifest and weights, and left no process.")


def serve(home: str, running: ExitStack) -> str:
    """In a process of its own, since this one must have no threads when it forks."""
    serving = "import sys, pathlib; from headrace.orchestration.server import private_server\n"
    serving += "with private_server(pathlib.Path(sys.argv[1])) as url:\n"
    serving += "    print(url, flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return (
        running.enter_context(subprocess.Popen([sys.executable, "-c", serving, home], **pipes))
        .stdout.readline()
        .strip()
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        os.environ |= {"PREFECT_HOME": scratch, "HEADRACE_RETRY_DELAYS": "0.1,0.1"}
        os.environ["PREFECT_API_URL"] = sys.argv[2] if sys.argv[2:] else serve(scratch, running)
        disturb(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 50)
