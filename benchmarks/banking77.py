"""`init` and `run` with no edit on 30 examples of each Banking77 intent, checked with plain `transformers`.

python -m benchmarks.banking77 DATA [--folder FOLDER]
"""

import argparse
import csv
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from random import Random
from statistics import fmean

from benchmarks.driving import headrace, lines
from benchmarks.generation import Questions

EXAMPLES_PER_INTENT = 30


def write_tables(data: Path, folder: Path) -> None:
    """Write a seeded sample of the training file, sorted by intent as that is, and the whole test file."""
    folder.mkdir(parents=True, exist_ok=True)
    with (data / "train.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    Random(0).shuffle(rows)
    by_intent = defaultdict(list)
    for row in rows:
        by_intent[row[1]].append(row)
    with (folder / "train.csv").open("w", newline="", encoding="utf-8") as file:
        sample = (row for each in by_intent.values() for row in each[:EXAMPLES_PER_INTENT])
        csv.writer(file).writerows([header, *sample])
    shutil.copyfile(data / "test.csv", folder / "test.csv")


def measure(data: Path, folder: Path) -> bool:
    write_tables(data, folder / "data")
    job, start = folder / "job.yaml", time.monotonic()
    estimate = headrace("init", folder / "data", "--out", job)["estimated_seconds"]
    report = headrace("run", job)
    before, after = report["metrics"]["before"], report["metrics"]["after"]
    print(job.read_text())
    print(f"{(time.monotonic() - start) / 60:.1f} minutes, and init said {estimate / 60:.1f}.")
    print(f"Accuracy on {after['prompts']}: {before['exact_match']:.2%} to {after['exact_match']:.2%}.")
    print(f"Macro-F1: {after['exact_match/macro_f1']:.2%}.", flush=True)

    questions = Questions(report["model"], data / "test.csv")
    replies = [questions.tokenizer.decode(ids) for ids in questions.with_generate(64)]
    plain = fmean(reply.strip() == label for reply, label in zip(replies, questions.labels, strict=True))
    scored = lines(Path(after["files"]) / "replies.jsonl")
    ours = {line["messages"][0]["content"].strip(): line["reply"] for line in scored}
    same = fmean(ours[text.strip()] == reply for text, reply in zip(questions.texts, replies, strict=True))
    print(f"Plain transformers on {len(replies)}: {plain:.2%}, with the same reply on {same:.2%}.")
    return after["exact_match"] >= 0.85 and abs(plain - after["exact_match"]) <= 0.005 and same >= 0.99


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--folder", type=Path, help="a new folder, which keeps the job and the model")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        met = measure(args.data.absolute() / "chat/banking77", (args.folder or Path(scratch)).absolute())
    sys.exit(0 if met else "A target was missed.")
