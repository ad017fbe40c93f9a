from datetime import UTC, datetime
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from headrace.errors import JobError
from headrace.runs.history import History
from headrace.runs.run_record import RunRecord
from headrace.store import Store
from tests.evaluation.nights import TRAIN
from tests.support import sums


def test_a_run_is_found_by_a_prefix_of_its_id_only_if_that_is_unique(tmp_path):
    history = History.for_job(Store(tmp_path), "job")
    for run in ("abc1", "abc23"):
        metrics = {"before": {}, "after": {}}
        history.save_run(RunRecord(run, datetime.now(UTC), 1, "manifest", {}, metrics, "gate", None, True))
    assert history.find("abc2") == "abc23"
    with pytest.raises(JobError, match="'abc' matches 2 runs"):
        history.find("abc")
    with pytest.raises(JobError, match="No finished run matches 'abd'"):
        history.find("abd")


def test_a_name_stays_text_in_the_model_card(fresh):
    report = fresh.job(sums(8), name="<img src=x>\n# [a](b)", seq_len=96, train=TRAIN).report("run")
    card = ModelCard.load(Path(report["model"], "README.md"))
    assert card.text.lstrip().startswith("# \\<img src=x\\> \\# \\[a\\](b)\n\nTrained")
