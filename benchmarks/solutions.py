"""Held-out preference accuracy on right and wrong GSM8K solutions, by examples/gsm8k_preferences.

python -m benchmarks.solutions DATA [KEY=VALUE...]
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.driving import EXAMPLES, headrace

if __name__ == "__main__":
    data = Path(sys.argv[1], "rollouts/gsm8k-model-solutions/example_model_solutions.jsonl.gz").resolve()
    source = {"path": str(data), "converter": "solutions:RatedSolutions"}
    flags = [part for each in (f"sources={json.dumps([source])}", *sys.argv[2:]) for part in ("--set", each)]
    with tempfile.TemporaryDirectory() as store:
        report = headrace(
            "run", EXAMPLES / "gsm8k_preferences/job.yaml", "--store", store, "--direct", *flags
        )
    before, after = (report["metrics"][when] for when in ("before", "after"))
    for name in ("preference_accuracy", "likelihood_accuracy", "length_baseline", "margin", "reply_length"):
        print(f"{name}: {before[name]:.3f} -> {after[name]:.3f}")
    gate = report["gate"]
    low, high = gate["interval"]
    print(f"Gain: {gate['gain']:.3f} ({low:.3f} to {high:.3f}), on {gate['topics']} questions")
    sys.exit(0 if low > 0 else "The target was missed.")
