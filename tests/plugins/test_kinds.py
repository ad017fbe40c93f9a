"""The contract that every kind keeps."""

from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import headrace
from headrace.plugin.registry import list_installed
from tests.plugins.music.data import tunes
from tests.plugins.preference.data import pairs as feedback
from tests.plugins.retrieval.data import pairs
from tests.plugins.rollouts.data import quiz
from tests.rounds.test_sampling import SCORERS, problems
from tests.support import jsonl, sums

RECORDS = {
    "chat": sums(60),
    "text": [{"text": f"Document {n}." + " More." * (n % 9)} for n in range(60)],
    "music": tunes(60),
    "preference": feedback(60),
    "prompts": problems(60),
    "reranking": pairs(60, 1),
    "retrieval": pairs(60, 1),
    "rollouts": quiz(30),
}


@pytest.fixture(params=list_installed("kind"))
def job(request, fresh, bert, cross_encoder, t5):
    fresh.model = {"retrieval": bert, "reranking": cross_encoder, "music": t5}.get(request.param, fresh.model)
    records = RECORDS[request.param]
    fresh.write("data.jsonl", jsonl([*records, records[0], {"nonsense": 1}]))
    fresh.write("own.py", SCORERS)
    return fresh.job(
        **{"scorers": ["own:Letters"]} if request.param == "prompts" else {},
        kind=request.param,
        dedup="exact",
        holdout=0.2,
        seq_len=96,
        train={"steps": 12, "rows_per_step": 4, "lr": 0.01, "max_new_tokens": 3},
    )


def test_every_record_is_accounted_for(job):
    records = job.prepare()["records"]
    assert records["kept"] + records["held_out"] == 60
    assert records["read"] == 62
    assert [drop["record"] for drop in job.drops()] == ["data.jsonl:61", "data.jsonl:62"]
    assert [sample["record"] for sample in job.inspect()] == [f"data.jsonl:{n}" for n in range(1, 61)]


def test_preparing_is_cached_and_the_same_in_any_store(job):
    manifest = Path(job.manifest())
    assert job.prepare()["parts"]["built"] == 0
    job.store = job.folder / "other"
    assert Path(job.manifest()).name == manifest.name


def test_a_resumed_loader_gives_the_same_batch(job):
    first, second = (headrace.load(job.manifest(), rows_per_step=4) for _ in range(2))
    list(islice(first, 17))
    second.load_state_dict(first.state_dict())
    expected, found = next(iter(first)), next(iter(second))
    assert expected.keys() == found.keys()
    for key, value in expected.items():
        np.testing.assert_equal(*(v.numpy() if torch.is_tensor(v) else v for v in (value, found[key])))


def test_training_improves_the_held_out_score_and_evaluate_agrees(job):
    report = job.report("run")
    before, after = report["metrics"]["before"], report["metrics"]["after"]
    name = next(name for name in ("loss", "ndcg@10", "reward") if name in before)
    assert after[name] < before[name] if name == "loss" else after[name] > before[name]
    assert Path(report["report"]).read_text().count("<svg") >= 2
    record = job.report("trace", "--step", 12)["records"][0]["record"]
    assert 12 in job.report("trace", "--record", record)["records"][0]["steps"]
    job.store = job.folder / "other"
    assert job.report("evaluate", "--model", report["model"])["metrics"] | {"files": 0} == after | {
        "files": 0
    }


def test_a_forced_number_of_steps_ends_in_fillers(job):
    planned = headrace.load(job.manifest(), epochs=1).steps
    batches = list(headrace.load(job.manifest(), epochs=1, steps=planned + 2))
    assert [batch["step"] for batch in batches] == list(range(planned + 2))
    assert (set(batches[-1]["source"]) <= {-1}, batches[-1]["denominator"]) == (True, 1)
    assert len(list(headrace.load(job.manifest(), steps=3))) == 3


def test_the_gate_compares_the_scores_that_evaluation_reports(job):
    report = job.report("run", "--set", "gate={}", "--set", "train.steps=1")
    gate, metrics = report["gate"], report["metrics"]
    assert (gate["incumbent"], gate["candidate"]) == pytest.approx(
        [metrics[when][gate["metric"]] for when in ("before", "after")]
    )
    assert gate["interval"][0] <= gate["gain"] <= gate["interval"][1]
    assert report["promoted"] == (gate["gain"] > 0)


def test_after_gc_nothing_is_built_or_trained_again(job):
    first = job.report("run", "--set", "train.steps=1")
    job.report("gc")
    assert not any(each["would_build"] for each in job.report("status")["sources"].values())
    assert job.report("run", "--set", "train.steps=1") == first | {
        "parts": {"built": 0, "reused": 1},
        "outcome": "unchanged",
    }
