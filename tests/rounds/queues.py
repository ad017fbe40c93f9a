"""The training keys of a job on a MongoDB queue, and ways to see what it has trained."""

import json
from collections import Counter
from pathlib import Path

TRAIN = {"rows_per_step": 2, "lr": 0.01, "checkpoint_every": 2, "device": "cpu"}


def counts(database):
    assert not database.Record.count_documents({"headrace.token": {"$exists": True}})
    return Counter(record.get("trained_count", 0) for record in database.Record.find())


def history(report):
    """How often the model was trained on each record, by the journal."""
    rounds = [json.loads(path.read_text()) for path in Path(report["model"]).parent.glob("rounds/0*.json")]
    return Counter(key for each in rounds if each["status"] == "acknowledged" for key in each["ids"])
