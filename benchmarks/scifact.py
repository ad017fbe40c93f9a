"""Scores all-MiniLM-L6-v2 on SciFact, fine-tunes it with examples/scifact, and compares the two.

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

PUBLISHED, IN_BATCH_BASELINE, MOST_MINUTES = 0.645, 0.664, 45


def paired_interval(before: Path, after: Path) -> list[float]:
    """The 95% bootstrap interval of the mean gain, over queries."""
    old, new = (
        {line["query"]: line["ndcg@10"] for line in lines(f / "queries.jsonl")} for f in (before, after)
    )
    return interval([new[query] - old[query] for query in old])


def rescored(model: str, data: Path, run: Path) -> float:
    """The largest difference between a score in the run file and the one from `SentenceTransformer`."""
    import gzip

    from sentence_transformers import SentenceTransformer

    with gzip.open(data / "corpus.jsonl.gz") as file:
        corpus = {row["_id"]: f"{row['title']} {row['text']}" for row in map(json.loads, file)}
    queries = {row["_id"]: row["text"] for row in lines(data / "queries.jsonl")}
    rows = [line.split() for line in run.read_text().splitlines()[::2999]]
    loaded = SentenceTransformer(model)
    scores = loaded.similarity_pairwise(
        loaded.encode_query([queries[row[0]] for row in rows]),
        loaded.encode_document([corpus[row[2]] for row in rows]),
    )
    return float(np.abs(scores.numpy() - [float(row[4]) for row in rows]).max())


def measure(data: Path, store: Path | None) -> bool:
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as url:
        shutil.make_archive(f"{folder}/scifact", "zip", data.parent, data.name)
        job = EXAMPLES / "scifact/job.yaml", "--store", store or f"{folder}/store"
        job += "--set", f"sources.0.path={url}/scifact.zip"
        before = headrace("evaluate", *job)["metrics"]
        report = headrace("run", *job)
        after = report["metrics"]["after"]
        low, high = paired_interval(Path(before["files"]), Path(after["files"]))
        minutes = training_minutes(report)
        difference = rescored(report["model"], data, Path(after["files"]) / "run-1.trec")
    gain = after["ndcg@10"] - before["ndcg@10"]
    for name, value in before.items():
        if isinstance(value, int | float):
            print(f"{name:20}{value:10.4g}{after[name]:10.4g}")
    print(f"Gain in nDCG@10: {gain:+.4f}, 95% interval {low:+.4f} to {high:+.4f}")
    print(f"Training: {minutes:.1f} minutes. In SentenceTransformer, scores differ by {difference:.1e}.")
    met = abs(before["ndcg@10"] - PUBLISHED) <= 0.002 and after["ndcg@10"] > IN_BATCH_BASELINE
    return met and minutes <= MOST_MINUTES and difference < 1e-4


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--store", type=Path, help="keeps the models and vectors")
    given = parser.parse_args()
    sys.exit(
        0 if measure(given.data.absolute() / "retrieval/scifact", given.store) else "A target was missed."
    )
