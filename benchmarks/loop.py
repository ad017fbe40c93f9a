"""The closed loop of examples/loop, on two seeds, with a `mongod` of its own.

python -m benchmarks.loop
"""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks.driving import EXAMPLES, headrace, logged
from tests.mongod import Mongod


def curve(seed: int) -> dict[int, float]:
    """By step, the mean reward on the unseen prompts."""
    with tempfile.TemporaryDirectory() as folder, Mongod(folder) as server:
        os.environ["ROLLOUTS"] = f"{server.uri}/loop"
        sampler = subprocess.Popen(
            [sys.executable, EXAMPLES / "loop/sampler.py", "--seed", str(seed)], stdout=sys.stderr
        )
        try:
            report = headrace(
                "run", EXAMPLES / "loop/job.yaml", "--store", f"{folder}/store", "--set", f"seed={seed}"
            )
        finally:
            sampler.terminate()
        during = {
            line["step"]: line["held_out/reward"] for line in logged(report) if "held_out/reward" in line
        }
    before, after = (report["metrics"][when]["reward"] for when in ("before", "after"))
    return {0: before, **during, report["steps"]: after}


if __name__ == "__main__":
    met = True
    for seed in (0, 1):
        start, rewards = time.monotonic(), curve(seed)
        points = ", ".join(f"{step}: {reward:.2f}" for step, reward in rewards.items())
        print(
            f"Seed {seed}, {(time.monotonic() - start) / 60:.1f} minutes. Reward by step: {points}",
            flush=True,
        )
        met &= rewards[0] < 0.3 and rewards[max(rewards)] > 0.7
    sys.exit(0 if met else "The target was missed.")
