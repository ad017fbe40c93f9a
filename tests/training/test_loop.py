import json
import os
import re
from pathlib import Path

import pytest

import headrace
from tests.training.runs import job_for, logged


def test_whoever_may_read_the_store_may_read_its_weights(fresh):
    before = os.umask(0o027)
    try:
        run = Path(job_for(fresh, steps=2).report("run")["model"]).parent
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in run.rglob("*.safetensors")] == [0o640] * 3


def test_divergence_names_the_step_and_its_records(fresh):
    job = job_for(fresh, lr=1e30)
    step, records = re.search(r"diverged at step (\d+):.* records: (.*)\.", job.refusal("run")).groups()
    loader = headrace.load(job.manifest(), rows_per_step=2)
    loader.seek(int(step) - 1)
    batch, by_record = next(iter(loader)), {each["record"]: each["input_ids"] for each in job.inspect()}
    rows = zip(batch["input_ids"], batch["lengths"], strict=True)
    expected = [ids.tolist() for row, sizes in rows for ids in row[: sum(sizes)].split(sizes)]
    assert [by_record[record] for record in records.split(", ")] == expected


def test_progress_reaches_the_terminal_and_the_tracker(fresh):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = job_for(fresh, tracker="tensorboard", eval_every=3).cli("run", "--json")
    assert all(word in result.err for word in ("step 7/7", "loss", "lr", "tokens/s", "GiB", "left", "epochs"))
    report = json.loads(result.out)
    events = EventAccumulator(str(next(Path(report["model"]).with_name("tensorboard").iterdir()))).Reload()
    losses = [line["loss"] for line in logged(report) if "loss" in line]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses)
    assert [event.step for event in events.Scalars("held_out/loss")] == [3, 6]
