"""One job with redaction, a scorer, replay, a gate and exports, through a kill, a refusal and an erasure."""

import json
import signal
import subprocess
import sys
from pathlib import Path

from tests.erasure.traces import holders
from tests.evaluation.colours import COLOURS, colours
from tests.support import chat

KILLED_IN_STEP_13 = """
import os, signal, sys
from headrace.cli.main import main
from headrace.training.optimizer import Optimizer

step = Optimizer.step
Optimizer.step = lambda self, n: os.kill(os.getpid(), signal.SIGKILL) if n == 13 else step(self, n)
main(sys.argv[1:])
"""
EMAIL, CUSTOMER = "jane.doe@example.com", "Zebulon Quixote"
TRAIN = {
    "steps": 80,
    "rows_per_step": 4,
    "lr": 0.02,
    "max_new_tokens": 8,
    "device": "cpu",
    "checkpoint_every": 10,
}


def test_five_nights(fresh):
    served = fresh.folder / "served"
    fresh.write("test.jsonl", colours(30, 900))
    fresh.job(
        sources=["days", {"path": "test.jsonl", "role": "eval"}],
        seq_len=128,
        filters=["redact"],
        scorers=["exact_match"],
        gate={"metric": "exact_match", "margin": -0.1},
        train=TRAIN | {"start_from": "current", "replay": 1},
        export=[{"use": "copy", "path": str(served)}],
    )

    def run():
        report = fresh.report("run")
        current = Path(report["current"]).resolve()
        pointer = json.loads((served / "current.json").read_text())
        copy = served / pointer["path"] / "model.safetensors"
        assert (pointer["run"], copy.read_bytes()) == (
            current.parent.name,
            (current / copy.name).read_bytes(),
        )
        assert not holders(EMAIL, fresh.store)
        return report, Path(report["model"]).parent.name, report["training"]

    fresh.write("days/1.jsonl", [*colours(150), chat(f"{EMAIL} R", "red")])
    report, first, _ = run()
    assert (report["outcome"], report["metrics"]["after"]["exact_match"] > 0.9) == ("promoted", True)

    fresh.write("days/2.jsonl", [*colours(59, 200), chat(f"{CUSTOMER} G", "green")])
    command = [sys.executable, "-c", KILLED_IN_STEP_13, *fresh.arguments("run", "--direct", "--workers", 1)]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert [each["step"] for each in fresh.report("status")["unfinished"]] == [13]
    report, second, training = run()
    assert (report["outcome"], training["new_records"], training["replayed_records"]) == ("promoted", 60, 60)

    fresh.write("days/3.jsonl", colours(500, 300, dict.fromkeys(COLOURS, "grey")))
    report, third, _ = run()
    assert (report["outcome"], Path(report["current"]).resolve().parent.name) == ("refused", second)
    assert any("surprise" in warning or "loss" in warning for warning in report["warnings"])

    (fresh.folder / "days/3.jsonl").unlink()
    assert holders(CUSTOMER, fresh.store)
    assert fresh.report("erase", "--match", CUSTOMER, "--yes")["runs"] == [second, third]
    report, fourth, training = run()
    assert (report["outcome"], training["new_records"]) == ("promoted", 59)
    assert not (fresh.store / "runs" / second).exists()

    fresh.write("days/5.jsonl", colours(30, 800))
    report, fifth, training = run()
    assert (report["outcome"], training["new_records"]) == ("promoted", 30)
    assert not holders(CUSTOMER, fresh.store)
    assert [(night["run"], night["started_from"]) for night in fresh.report("history")["runs"]] == [
        (first, None),
        (second, first),
        (third, second),
        (fourth, first),
        (fifth, fourth),
    ]
    fresh.report("gc")
    assert run()[0]["outcome"] == "unchanged"
