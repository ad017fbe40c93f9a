"""Runs `init`'s job for a folder of AWS's guides with three seeds, and scores it on people's questions.

With --tuning it scores aws_docs_tuning.csv instead: model-written questions, on which to choose a recipe.

python -m benchmarks.aws_docs DATA
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.driving import headrace, interval, lines, training_minutes

TARGET_NDCG = 0.85
SEEDS = 3


def read_scores(metrics: dict, baseline: str | None = None) -> np.ndarray:
    rows = lines(Path(metrics["files"], "queries.jsonl"))
    return np.array([(row["baselines"][baseline] if baseline else row)["ndcg@10"] for row in rows])


def measure(pages: Path, questions: Path, folder: Path) -> bool:
    """Print the scores with their intervals over the questions, and return whether the target was met."""
    job, trained = folder / "job.yaml", []
    if not job.exists():
        print(headrace("init", pages, questions, "--out", job)["keys"])
    for seed in range(SEEDS):
        report = headrace("run", job, "--direct", "--no-promote", "--set", f"seed={seed}")
        trained.append(read_scores(report["metrics"]["after"]))
        print(f"Seed {seed}: {trained[-1].mean():.4f}, in {training_minutes(report):.1f} minutes", flush=True)
    mean, before = np.mean(trained, axis=0), report["metrics"]["before"]
    base, bm25 = read_scores(before), read_scores(before, "bm25")
    rows = {
        "Base": base,
        "BM25": bm25,
        "Trained": mean,
        "Over the base": mean - base,
        "Over BM25": mean - bm25,
    }
    for name, scores in rows.items():
        low, high = interval(scores.tolist())
        print(f"{name:14} {scores.mean():.4f}, 95% interval {low:.3f} to {high:.3f}, {len(scores)} questions")
    return bool(mean.mean() >= TARGET_NDCG and mean.mean() > bm25.mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--folder", type=Path, help="keeps the job and its store")
    args = parser.parse_args()
    documents = args.data.absolute() / "documents"
    tuning = Path(__file__).absolute().with_name("aws_docs_tuning.csv")
    with tempfile.TemporaryDirectory() as scratch:
        questions = tuning if args.tuning else documents / "aws-docs.questions.part.csv"
        is_met = measure(documents / "aws-docs", questions, args.folder or Path(scratch))
    sys.exit(0 if is_met or args.tuning else "A target was missed.")
