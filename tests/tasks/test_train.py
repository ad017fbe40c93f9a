import shutil
from pathlib import Path

from headrace.store.paths import hold_lock
from headrace.training.optimizer import Optimizer
from tests import tiny
from tests.support import sums
from tests.training.runs import job_for


def test_a_run_that_has_finished_or_is_running_is_not_started_again(fresh, monkeypatch):
    job = job_for(fresh)
    first = job.report("run")
    monkeypatch.setattr(Optimizer, "step", None)
    assert job.report("run") == first | {"parts": {"built": 0, "reused": 1}, "outcome": "unchanged"}
    shutil.rmtree(first["model"])
    with hold_lock(Path(first["model"]).with_name("lock")):
        result = job.cli("run")
    assert result.code == 1
    assert "Another process is training this run" in result.err


def test_other_settings_or_weights_make_another_run(fresh):
    job = job_for(fresh, steps=1)
    models = {job.report("run")["model"], job.report("run", "--set", "train.lr=0.02")["model"]}
    tiny.save_model(
        job.folder / "model", tokenizer=tiny.small_tokenizer(), attention_dropout=0.3, initializer_range=0.1
    )
    assert len(models | {job.report("run")["model"]}) == 3


def test_a_change_that_no_batch_shows_trains_nothing(fresh):
    fresh.write("d/a.jsonl", sums(9))
    first = fresh.job(sources=["d"], train={"steps": 1}).report("run")
    fresh.write("d/README.md", "About the data.")
    second = fresh.report("run")
    assert (first["manifest"] != second["manifest"], first["model"]) == (True, second["model"])
