"""Scores ms-marco-MiniLM-L6-v2 over BM25 on SciFact, before and after examples/scifact fine-tunes it.

python -m benchmarks.reranker DATA
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.driving import EXAMPLES, headrace, interval, lines, training_minutes

PUBLISHED_NDCG = 0.688
TARGET_NDCG = 0.72


def measure(data: Path, store: Path | None) -> bool:
    """Print the scores on all, seen and unseen queries, and return whether both targets were met."""
    with tempfile.TemporaryDirectory() as folder:
        job = EXAMPLES / "scifact/reranker.yaml", "--direct", "--store", store or folder
        report = headrace("run", *job, "--set", f"sources.0.path={data}")
        before, after = report["metrics"]["before"], report["metrics"]["after"]
        old, new = (lines(Path(each["files"]) / "queries.jsonl") for each in (before, after))
        print(f"Training: {training_minutes(report):.1f} minutes. Recall@100: {after['recall@100']:.3f}")
    for name, sides in {"": (True, False), "_seen": (True,), "_unseen": (False,)}.items():
        metric = f"ndcg@10{name}"
        gains = [
            b["ndcg@10"] - a["ndcg@10"]
            for a, b in zip(old, new, strict=True)
            if b["positive_in_train"] in sides
        ]
        low, high = interval(gains)
        print(
            f"{metric:15} {len(gains)} queries: BM25 {after['baselines']['first_stage'][metric]:.4f}, "
            f"before {before[metric]:.4f}, after {after[metric]:.4f}; gain {low:+.3f} to {high:+.3f}"
        )
    return abs(before["ndcg@10"] - PUBLISHED_NDCG) <= 0.01 and after["ndcg@10"] >= TARGET_NDCG


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--store", type=Path, help="keeps the models and scores")
    args = parser.parse_args()
    sys.exit(0 if measure(args.data.absolute() / "retrieval/scifact", args.store) else "A target was missed.")
