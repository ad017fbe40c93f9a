"""The fixed layer that damps what all passages share."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer

from headrace.plugins.retrieval.whitening import compute_whitening
from tests.plugins.retrieval.data import encode, ndcg, pairs
from tests.training.runs import interrupt, logged, uninterrupted

TRAIN = {"steps": 3, "rows_per_step": 6, "lr": 0.01, "whiten": True}


def matrix(folder):
    return SentenceTransformer(str(folder), device="cpu").whitening.linear.weight.data


@given(st.integers(1, 40), st.integers(2, 12), st.integers(0, 99))
def test_it_damps_what_vectors_share_and_keeps_their_length_however_few_they_are(count, width, seed):
    vectors = torch.randn(count, width, generator=torch.Generator().manual_seed(seed)) + 5
    whitening = compute_whitening(vectors)
    whitened = vectors @ whitening
    assert torch.allclose(whitening, whitening.T, atol=1e-5)
    assert torch.isclose(whitened.norm(), vectors.norm(), rtol=1e-4)
    assert torch.linalg.cond(whitening) < (10 * width + 2) ** 0.25
    shared = torch.linalg.svd(vectors).Vh[0]
    assert torch.isclose((shared @ whitening).norm(), torch.linalg.eigvalsh(whitening)[0], rtol=1e-4)


def test_it_is_fitted_to_the_passages_and_is_in_the_loss_and_the_saved_model_but_not_in_the_base(search):
    search.write("test.jsonl", held_out := pairs(40)[6:])
    search.job(
        records := pairs(6), sources=["data.jsonl", {"path": "test.jsonl", "role": "eval"}], train=TRAIN
    )
    report, base = search.report("run"), SentenceTransformer(str(search.model))
    queries, passages = (torch.nn.functional.normalize(each) for each in encode(base, records))
    expected = compute_whitening(passages)
    assert torch.allclose(matrix(report["model"]), expected, atol=1e-3)
    logits = base.similarity(queries @ expected, passages @ expected) / 0.05
    loss = torch.nn.functional.cross_entropy(logits, torch.arange(6))
    assert logged(report)[0]["loss"] == pytest.approx(float(loss), rel=1e-3)
    for side, model in (("before", base), ("after", SentenceTransformer(report["model"]))):
        assert report["metrics"][side]["ndcg@10"] == pytest.approx(ndcg(model, held_out), abs=1e-5)
    assert "rules out `init: random`" in search.refusal("run", "--set", "train.init=random")


def test_a_resumed_run_a_sharded_one_and_the_next_night_have_the_same_layer(search, monkeypatch):
    search.store = search.folder / "store"  # vectors that other tests have cached differ by rounding
    search.job(pairs(30), train=TRAIN | {"checkpoint_every": 1, "start_from": "current"})
    interrupt(search, monkeypatch, 2)
    first, whole = (
        SentenceTransformer(each["model"]) for each in (search.report("run"), uninterrupted(search))
    )
    torch.testing.assert_close(first.state_dict(), whole.state_dict(), rtol=0, atol=0)
    search.write("data.jsonl", pairs(50))
    later = Path(search.report("run", "--set", "train.save_precision=bf16")["model"])
    modules = json.loads((later / "modules.json").read_text())
    assert [each["type"].rpartition(".")[2] for each in modules] == [
        "Transformer",
        "Pooling",
        "Dense",
        "Normalize",
    ]
    assert torch.equal(matrix(later).bfloat16(), first.whitening.linear.weight.bfloat16())
    search.job(pairs(30), name="whitened-in-shards", train=TRAIN | {"devices": 2, "parallel": "fsdp"})
    assert torch.allclose(matrix(search.report("run")["model"]), first.whitening.linear.weight, atol=1e-4)


def test_a_job_that_replays_fits_it_to_all_passages_and_not_to_the_nights(search):
    train = TRAIN | {"start_from": "current", "replay": 1}
    first = search.job(pairs(30), name="whitened-late", train=train | {"whiten": False}).report("run")
    later = search.job(records := pairs(31), name="whitened-late", train=train).report("run")
    passages = torch.nn.functional.normalize(encode(SentenceTransformer(first["model"]), records)[1])
    assert torch.allclose(matrix(later["model"]), compute_whitening(passages), atol=1e-3)


def test_an_adapter_is_not_published_without_it(search):
    export = {"use": "copy", "path": "out", "what": "adapter"}
    search.job(pairs(9), name="whitened-adapter", train=TRAIN | {"lora": {"rank": 2}}, export=[export])
    (result,) = search.report("run")["exports"]
    assert "lacks an embedder's dense layers" in result["error"]
    assert not (search.folder / "out" / "current.json").exists()
