"""The share of its time that training waits for data, for the bundled example of each kind.

python -m benchmarks.waiting
"""

import sys
import tempfile

from benchmarks.driving import EXAMPLES, headrace

if __name__ == "__main__":
    shares = []
    for job in (EXAMPLES / "demo/job.yaml", *sorted(EXAMPLES.glob("small/*.yaml"))):
        with tempfile.TemporaryDirectory() as store:
            training = headrace("run", job, "--direct", "--store", store)["training"]
        shares.append(training["data_wait"])
        print(f"{job.relative_to(EXAMPLES)}: {shares[-1]:.2%} of {training['seconds']:.0f} s", flush=True)
    sys.exit(0 if max(shares) < 0.01 else "A target was missed.")
