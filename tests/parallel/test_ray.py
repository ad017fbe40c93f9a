"""Ray looks for cloud metadata services whatever its settings, so it runs where there is only loopback."""

import json
import os
import secrets
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests import tiny
from tests.plugins.music.data import tunes
from tests.plugins.retrieval.data import beir
from tests.plugins.retrieval.test_stages import DOCUMENTS
from tests.plugins.rollouts.data import quiz
from tests.support import ROOT, Project, jsonl, sums

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]

# Notes where it runs, and at one record kills the Ray worker that its pool belongs to.
SABOTAGE = """
import multiprocessing, os, signal
from pathlib import Path
from headrace.plugin import Converter

class Sabotage(Converter):
    def convert(self, raw):
        if node := os.environ.get("NODE"):
            notes, parent = Path(os.environ["NOTES"]), multiprocessing.parent_process()
            (notes / f"{node} {'pool' if parent else 'worker'}").touch()
            if raw["messages"][0]["content"].startswith("70+") and not (notes / "killed").exists():
                (notes / "killed").touch()
                os.kill(parent.pid, signal.SIGKILL)
        yield raw
"""


def test_ray_gives_the_shards_of_a_local_run_for_every_kind_also_when_a_worker_is_killed(
    tmp_path, small, bert, t5
):
    if subprocess.run([*ISOLATED, "ip", "link"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("cannot make a network namespace")
    kinds = {"chat": small, "text": small, "retrieval": bert, "rollouts": small, "music": t5}
    jobs = {kind: Project(tmp_path / kind, tmp_path / "local", model, kind) for kind, model in kinds.items()}
    for number in range(8):  # the blanks make each file a part
        jobs["chat"].write(f"data/{number}.jsonl", jsonl(sums(30, 20 * number)) + " " * (1 << 20))
    jobs["chat"].write("sabotage.py", SABOTAGE)
    jobs["chat"].job(sources=[{"path": "data", "converter": "sabotage:Sabotage"}], augment=["turn_prefixes"])
    jobs["text"].job([{"text": f"text {n}"} for n in range(9)])
    jobs["rollouts"].job(quiz(4))
    jobs["music"].job(tunes(5), augment=[{"use": "transpose", "variants": 2}])
    teacher = tiny.save_encoder(tmp_path / "teacher", "AutoModelForSequenceClassification", num_labels=1)
    beir(jobs["retrieval"], DOCUMENTS, {"q": "stone", "t": "apple"}, train="q\td1\t1\nt\td2\t1")
    sources = [{"path": "set", "mine": {"model": model, "ranks": [0, 9]}} for model in ("bm25", bert)]
    jobs["retrieval"].job(sources=sources, teacher=teacher, dedup="none")
    expected = [Path(job.manifest()).name for job in jobs.values()]

    for job in jobs.values():
        job.store = tmp_path / "shared"
    commands = [job.arguments("prepare", *["--direct"] * (kind != "text")) for kind, job in jobs.items()]
    (home := tmp_path / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {"HOME": str(home), "NOTES": str(home), "PREFECT_HOME": str(home), "HF_HUB_OFFLINE": "1"}
    environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    environment |= {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with tempfile.TemporaryDirectory() as short:  # the paths of Ray's sockets have a limit
        done = subprocess.run(
            [*ISOLATED, sys.executable, "-m", "tests.parallel.on_ray", json.dumps(commands)],
            cwd=ROOT,
            env={name: value for name, value in os.environ.items() if "PREFECT" not in name}
            | environment
            | {"RAY_TMPDIR": short},
            capture_output=True,
            text=True,
        )
    print(done.stderr)
    assert done.returncode == 0
    # A manifest's name is the digest of its content, which names the shards by the digests of theirs.
    assert [Path(json.loads(line)["manifest"]).name for line in done.stdout.splitlines()] == expected
    assert {"first pool", "second pool", "killed"} <= {path.name for path in home.iterdir()}
    (database,) = home.glob("*.db")
    shown = sqlite3.connect(database).execute("select name, state_type from task_run").fetchall()
    assert ("tokenize data.jsonl 1/1", "COMPLETED") in shown
