"""Vectors that can be cut short."""

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MatryoshkaLoss, MultipleNegativesRankingLoss

from tests.plugins.retrieval.data import ndcg, pairs
from tests.training.runs import logged


def test_the_loss_is_the_mean_over_the_sizes_as_in_sentence_transformers(search):
    records = pairs(6)
    report = search.job(records, train={"steps": 1, "rows_per_step": 6, "matryoshka": [8, 4]}).report("run")
    model = SentenceTransformer(str(search.model))
    loss = MatryoshkaLoss(model, MultipleNegativesRankingLoss(model), [16, 8, 4], [1 / 3] * 3)
    columns = [each["query"] for each in records], [each["pos"][0] for each in records]
    with torch.no_grad():
        expected = float(loss(list(map(model.preprocess, columns)), None))
    assert logged(report)[0]["loss"] == pytest.approx(expected, rel=1e-4)


def test_each_size_is_scored_as_a_client_would_cut_it_and_can_be_gated(search):
    search.write("test.jsonl", records := pairs(60)[40:])
    keys = {
        "sources": ["data.jsonl", {"path": "test.jsonl", "role": "eval"}],
        "gate": {"metric": "ndcg@10/4"},
    }
    report = search.job(pairs(40), train={"steps": 3, "lr": 0.01, "matryoshka": [4]}, **keys).report("run")
    expected = ndcg(SentenceTransformer(report["model"], truncate_dim=4), records)
    after = report["metrics"]["after"]
    assert after["ndcg@10/4"] == pytest.approx(expected, abs=1e-5) == report["gate"]["candidate"]
    assert after["ndcg@10/4"] != after["ndcg@10"]
    assert "only sizes below 16" in search.refusal("run", "--set", "train.matryoshka=[4, 16]")
