"""Banking77 over four nights, with and without replay, beside one run on everything; and `suspects`.

python -m benchmarks.replay DATA [--folder FOLDER] [--only full|first]

The gate sees other questions of the training file. Only the final models are scored on the test file.
"""

import argparse
import csv
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import yaml

from benchmarks.banking77 import EXAMPLES_PER_INTENT
from benchmarks.driving import headrace, interval, lines
from benchmarks.inputs import MODEL

NIGHTS, INTENTS_PER_NIGHT = 3, 4
VALIDATION_PER_INTENT = 10
NOISY_RECORDS, NOISE = 1000, 0.05
TRAIN = {"epochs": 4, "rows_per_step": 1, "max_new_tokens": 26, "precision": "auto", "lr": 3e-4}
"""What `init` writes for this data."""

Rows = list[list[str]]


class Banking:
    """The training file in three disjoint samples, and the order in which the intents arrive."""

    def __init__(self, data: Path) -> None:
        self.test = data / "test.csv"
        with (data / "train.csv").open(newline="", encoding="utf-8") as file:
            rows = list(csv.reader(file))[1:]
        Random(0).shuffle(rows)
        self._by_intent = defaultdict(list)
        for row in rows:
            self._by_intent[row[1]].append(row)
        self.intents = Random(0).sample(sorted(self._by_intent), len(self._by_intent))
        self.late_intents = set(self.intents[-NIGHTS * INTENTS_PER_NIGHT :])
        end = EXAMPLES_PER_INTENT + VALIDATION_PER_INTENT
        self.validation = self._take(self.intents, slice(EXAMPLES_PER_INTENT, end))
        self.spare = self._take(self.intents, slice(end, None))

    def training(self, night: int) -> Rows:
        known = len(self.intents) - (NIGHTS - night) * INTENTS_PER_NIGHT
        return self._take(self.intents[:known], slice(EXAMPLES_PER_INTENT))

    def _take(self, intents: list[str], examples: slice) -> Rows:
        return [row for intent in intents for row in self._by_intent[intent][examples]]


def write_job(folder: Path, banking: Banking, rows: Rows, **train: object) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in (("train", rows), ("validation", banking.validation)):
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "category"), *table])
    job = {
        "kind": "chat",
        "model": MODEL,
        "seq_len": 1024,
        "sources": ["train.csv", {"path": "validation.csv", "role": "eval"}],
        "fields": {"prompt": "text", "completion": "category"},
        "scorers": ["exact_match"],
        "gate": False,  # it would refuse the nights that forget, which are to be measured
        "train": TRAIN | {"start_from": "current", "keep_checkpoints": 1} | train,
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    return folder / "job.yaml"


def run_night(folder: Path, banking: Banking, night: int, **train: object) -> Any:
    return headrace("run", write_job(folder, banking, banking.training(night), **train), "--direct")


def continue_nights(first: Path, folder: Path, banking: Banking, **train: object) -> list[Any]:
    """Copy the first night's store, and add the other intents. Return the history of those nights."""
    if not folder.exists():
        shutil.copytree(first, folder, symlinks=True)
    for night in range(len(headrace("history", folder / "job.yaml")["runs"]), NIGHTS + 1):
        run_night(folder, banking, night, **train)
    return headrace("history", folder / "job.yaml")["runs"][1:]


def score_test(folder: Path, banking: Banking) -> dict[str, tuple[str, float]]:
    """Return the intent of each test question, and whether the current model names it."""
    model, test = folder / ".headrace/jobs/job/current", f"sources.1.path={banking.test}"
    metrics = headrace("evaluate", folder / "job.yaml", "--direct", "--model", model, "--set", test)[
        "metrics"
    ]
    return {
        line["example"]: (line["reference"]["content"], line["scores"]["exact_match"])
        for line in lines(Path(metrics["files"]) / "replies.jsonl")
    }


def measure_replay(banking: Banking, folder: Path) -> bool:
    full_tokens = run_night(folder / "full", banking, NIGHTS)["training"]["tokens"]
    run_night(folder / "first", banking, 0)
    full = score_test(folder / "full", banking)
    met = True
    for name, replay in (("full", None), ("replay", 3), ("no-replay", 0)):
        nights = (
            [] if replay is None else continue_nights(folder / "first", folder / name, banking, replay=replay)
        )
        shares = [night["training"]["tokens"] / full_tokens for night in nights]
        scores = score_test(folder / name, banking)
        old, new = (
            fmean(score for intent, score in scores.values() if (intent in banking.late_intents) == is_late)
            for is_late in (False, True)
        )
        gaps = [scores[key][1] - full[key][1] for key in full]
        print(
            f"{name}: {fmean(score for _, score in scores.values()):.1%} on {len(scores)} questions, "
            f"{old:.1%} on old intents and {new:.1%} on new ones. "
            f"Against the full run: {100 * fmean(gaps):+.1f} points "
            f"({' to '.join(f'{100 * end:+.1f}' for end in interval(gaps))}). Of its {full_tokens:,} tokens, "
            f"the nights trained on: {', '.join(f'{share:.1%}' for share in shares) or 'all'}.",
            flush=True,
        )
        if replay:
            met &= fmean(gaps) >= -0.02 and max(shares) <= 0.3
    return met


def measure_suspects(banking: Banking, folder: Path) -> bool:
    """Add a night of further questions to the job that had replay, some with another intent's label."""
    met = True
    for seed in range(3):
        random, old = Random(seed), banking.training(NIGHTS)
        new = [list(row) for row in random.sample(banking.spare, NOISY_RECORDS)]
        swapped = random.sample(new, round(NOISE * len(new)))
        for row in swapped:
            row[1] = random.choice([intent for intent in banking.intents if intent != row[1]])
        if not (folder / "noisy").exists():
            shutil.copytree(folder / "replay", folder / "noisy", symlinks=True)
        # One line for each row, so that a record's line tells which it is.
        rows = [[" ".join(row[0].splitlines()), row[1]] if row in new else row for row in old + new]
        job = write_job(folder / "noisy", banking, rows, replay=3)
        first_line = len(job.with_name("train.csv").read_text().splitlines()) - len(new) + 1
        wrong = {f"train.csv:{first_line + new.index(row)}" for row in swapped}
        top = headrace("suspects", job)["suspects"][: len(new) // 10]
        found = len(wrong & {suspect["record"] for suspect in top})
        print(f"suspects, seed {seed}: the first {len(top)} hold {found} of {len(wrong)} swapped labels.")
        met &= found >= 0.8 * len(wrong)
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--folder", type=Path, help="keeps the jobs, so that a second call continues")
    parser.add_argument(
        "--only", choices=["full", "first"], help="train just this long run, to do both at once"
    )
    args = parser.parse_args()
    banking = Banking(args.data.absolute() / "chat/banking77")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.folder or Path(scratch)).absolute()
        if args.only:
            run_night(folder / args.only, banking, NIGHTS if args.only == "full" else 0)
            sys.exit()
        met = [measure_replay(banking, folder), measure_suspects(banking, folder)]
    sys.exit(0 if all(met) else "A target was missed.")
