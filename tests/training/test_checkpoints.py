import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.training.runs import interrupt, job_for, logged, uninterrupted, weights


@pytest.mark.parametrize("train", [{}, {"lora": {"rank": 2, "dropout": 0.2}}, {"init": "random"}])
def test_an_interrupted_run_reaches_the_same_weights_with_dropout_on(fresh, monkeypatch, train):
    job = job_for(fresh, **train)
    for step in (1, 3, 6):
        interrupt(job, monkeypatch, step)
    result = job.cli("run", "--json")
    assert "Continuing after step 6 of 7" in result.err
    resumed, whole = json.loads(result.out), uninterrupted(job)
    assert weights(resumed) == weights(whole)
    assert [line["loss"] for line in logged(resumed)] == [line["loss"] for line in logged(whole)]
    assert sorted(path.name for path in Path(resumed["model"]).with_name("checkpoints").iterdir()) == [
        "step-00000004",
        "step-00000006",
    ]


KILLED_WHILE_SAVING = """
import os, signal, sys
from headrace.cli.main import main
from headrace.training import checkpoints
save = checkpoints.save_file
def dying(tensors, path):
    save(tensors, path)
    if "00004" in str(path):
        os.kill(os.getpid(), signal.SIGKILL)
checkpoints.save_file = dying
main(sys.argv[1:])
"""


def test_a_run_killed_while_saving_continues_from_the_checkpoint_before(fresh):
    job = job_for(fresh)
    arguments = job.arguments("run", "--direct", "--workers", 1)
    assert (
        subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, *arguments]).returncode == -signal.SIGKILL
    )
    result = job.cli("run", "--json")
    assert "Continuing after step 2" in result.err
    assert weights(json.loads(result.out)) == weights(uninterrupted(job))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]]
)
def test_a_truncated_or_altered_checkpoint_is_passed_over(fresh, monkeypatch, damage):
    job = job_for(fresh)
    interrupt(job, monkeypatch, 5)
    file = next(job.store.glob("runs/*/checkpoints/step-00000004/optimiser.safetensors"))
    file.write_bytes(damage(file.read_bytes()))
    assert "Continuing after step 2" in job.cli("run").err
