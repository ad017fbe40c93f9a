"""Evaluates all-MiniLM-L6-v2 on SciFact, fine-tunes it with examples/scifact, and compares the two.

python -m benchmarks.scifact DATA
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.driving import EXAMPLES, headrace, interval, lines, serving, training_minutes

PUBLISHED_NDCG = 0.645
"""The base model's published nDCG@10, which the evaluation must reproduce."""
IN_BATCH_BASELINE_NDCG = 0.664
"""The nDCG@10 that the fine-tuned model must beat."""
MAX_MINUTES = 45


def bootstrap_gain(before: Path, after: Path) -> list[float]:
    """Return the 95% paired bootstrap interval of the mean gain in nDCG@10 between two evaluation folders."""
    old, new = (
        {line["query"]: line["ndcg@10"] for line in lines(f / "queries.jsonl")} for f in (before, after)
    )
    return interval([new[query] - old[query] for query in old])


def measure_score_error(model: str, data: Path, run: Path) -> float:
    """Return the largest difference between a sample of the run file's scores and `SentenceTransformer`'s."""
    import gzip

    from sentence_transformers import SentenceTransformer

    with gzip.open(data / "corpus.jsonl.gz") as file:
        corpus = {row["_id"]: f"{row['title']} {row['text']}" for row in map(json.loads, file)}
    queries = {row["_id"]: row["text"] for row in lines(data / "queries.jsonl")}
    rows = [line.split() for line in run.read_text().splitlines()[::2999]]
    embedder = SentenceTransformer(model)
    scores = embedder.similarity_pairwise(
        embedder.encode_query([queries[row[0]] for row in rows]),
        embedder.encode_document([corpus[row[2]] for row in rows]),
    )
    return float(np.abs(scores.numpy() - [float(row[4]) for row in rows]).max())


def measure(data: Path, store: Path | None) -> bool:
    """Evaluate, train and evaluate again. Print the results, and return whether all targets were met."""
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as url:
        shutil.make_archive(f"{folder}/scifact", "zip", data.parent, data.name)
        job = EXAMPLES / "scifact/job.yaml", "--store", store or f"{folder}/store"
        job += "--set", f"sources.0.path={url}/scifact.zip"
        before = headrace("evaluate", *job)["metrics"]
        report = headrace("run", *job)
        after = report["metrics"]["after"]
        low, high = bootstrap_gain(Path(before["files"]), Path(after["files"]))
        minutes = training_minutes(report)
        difference = measure_score_error(report["model"], data, Path(after["files"]) / "run-1.trec")
    gain = after["ndcg@10"] - before["ndcg@10"]
    for name, value in before.items():
        if isinstance(value, int | float):
            print(f"{name:20}{value:10.4g}{after[name]:10.4g}")
    print(f"Gain in nDCG@10: {gain:+.4f}, 95% interval {low:+.4f} to {high:+.4f}")
    print(f"Training: {minutes:.1f} minutes. In SentenceTransformer, scores differ by {difference:.1e}.")
    is_reproduced = abs(before["ndcg@10"] - PUBLISHED_NDCG) <= 0.002
    is_better = after["ndcg@10"] > IN_BATCH_BASELINE_NDCG
    return is_reproduced and is_better and minutes <= MAX_MINUTES and difference < 1e-4


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--store", type=Path, help="keeps the models and vectors")
    args = parser.parse_args()
    sys.exit(0 if measure(args.data.absolute() / "retrieval/scifact", args.store) else "A target was missed.")
