"""A classification task that a tiny model learns in a second."""

import json
from pathlib import Path

from tests.support import chat

COLOURS = {"R": "red", "G": "green", "B": "blue"}
TRAIN = {"steps": 60, "rows_per_step": 4, "lr": 0.02, "max_new_tokens": 8, "device": "cpu"}
UNTRAINED = {"steps": 2, "lr": 1e-6}


def colours(count, start=0, names=COLOURS):
    return [chat(f"{n} {'RGB'[n % 3]}", names["RGB"[n % 3]], number=n) for n in range(start, start + count)]


def colour_job(project, train=None, **keys):
    project.write("test.jsonl", colours(30, 500))
    sources = ["data.jsonl", {"path": "test.jsonl", "role": "eval"}]
    defaults = {
        "sources": sources,
        "seq_len": 128,
        "scorers": ["exact_match"],
        "train": TRAIN | (train or {}),
    }
    return project.job(colours(150), **defaults | keys)


def right_colour(request):
    return COLOURS[request["messages"][-1]["content"][-1]]


def replies(metrics):
    return [json.loads(line) for line in (Path(metrics["files"]) / "replies.jsonl").read_text().splitlines()]
