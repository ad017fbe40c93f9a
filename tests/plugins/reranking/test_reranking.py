"""The reranking kind, beside sentence-transformers' `CrossEncoder`."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder
from tokenizers import Tokenizer, processors
from transformers import PreTrainedTokenizerFast

from headrace.errors import JobError
from headrace.manifest import read_manifest
from headrace.models import Model
from headrace.plugin.exporter import HeldOut
from headrace.plugins.exporters.onnx.reranker import check_reranker
from headrace.plugins.reranking.pairs import PairEncoder
from headrace.plugins.retrieval.tokenizer import TokenizedText
from tests import tiny
from tests.plugins.documents import pages
from tests.plugins.retrieval.data import WORDS, batches, beir, pairs
from tests.support import Project
from tests.training.runs import interrupt, logged, uninterrupted, weights

RAW = {"activation_fn": torch.nn.Identity()}


@pytest.fixture
def job(tmp_path, cross_encoder):
    return Project(tmp_path, tmp_path / "store", cross_encoder, "reranking")


def run_file(metrics, number=1):
    run = {}
    for query, _, document, _, score, _ in map(
        str.split, Path(metrics["files"], f"run-{number}.trec").read_text().splitlines()
    ):
        run.setdefault(query, {})[document] = float(score)
    return run


def collection(job, **keys):
    documents = {f"d{n}": f"{WORDS[n % 14]} {WORDS[n // 3]} number{n}" + " indeed" * n for n in range(30)}
    queries = {f"q{n}": f"{WORDS[n % 14]} {WORDS[n // 3]}" for n in range(1, 17)}
    train, test = ("".join(f"q{n} d{n} 1\n" for n in numbers) for numbers in (range(1, 11), range(11, 17)))
    beir(job, documents, queries, train=train, test=test).job(sources=["set"], **keys)
    return documents, queries


def test_it_reranks_the_first_stages_top_and_the_saved_model_gives_the_same_scores(job):
    documents, queries = collection(job, depth=4, seq_len=20, train={"steps": 3, "lr": 0.01})
    report = job.report("run")
    after = report["metrics"]["after"]
    run, model = run_file(after), CrossEncoder(report["model"], **RAW)
    assert {len(hits) for hits in run.values()} == {4}
    for query, hits in run.items():
        assert all(set(queries[query].split()) & set(documents[name].split()) for name in hits)
        expected = model.predict([(queries[query], documents[name]) for name in hits])
        assert list(hits.values()) == pytest.approx(expected, abs=1e-4)
    assert run != run_file(report["metrics"]["before"])
    assert after["baselines"]["first_stage"]["recall@100"] == after["recall@100"]
    assert after["baselines"]["first_stage"]["mrr@10"] > after["mrr@10"]
    assert "First stage" in Path(report["report"]).read_text()
    assert "pipeline_tag: text-ranking" in Path(report["model"], "README.md").read_text()
    found = job.report("search", queries["q12"], "--model", report["model"])["current"]["passages"]
    assert [hit["document"] for hit in found] == list(run["q12"])
    assert job.report("suspects", "--all")["scored"] == 16
    assert job.report("run", "--set", "depth=3")["model"] == report["model"]


@pytest.mark.parametrize("distill", [None, "kl_div"])
def test_the_loss_is_the_softmax_over_each_group(job, distill):
    records = [each | {"pos_scores": [2], "neg_scores": [1, -1]} for each in pairs(3, 2)] + pairs(5, 1)[3:]
    job.job(records, mine=None, train={"steps": 1, "rows_per_step": 5, "distill": distill, "micro_rows": 2})
    model, expected = CrossEncoder(str(job.model), **RAW), 0
    for record in records:
        scores = model.predict([(record["query"], text) for text in record["pos"] + record["neg"]])
        logprobs = torch.tensor(scores).log_softmax(0)
        expected -= logprobs[0]
        if distill and "pos_scores" in record:
            expected -= torch.tensor([2.0, 1, -1]).softmax(0) @ logprobs
    assert logged(job.report("run"))[0]["loss"] == pytest.approx(float(expected) / 5, rel=1e-4)


def test_an_embedder_gets_a_head_and_learns_from_a_teacher(job, bert, cross_encoder):
    train = {"epochs": 12, "lr": 0.003, "distill": "kl_div"}
    collection(job, model=bert, teacher=cross_encoder, train=train)
    report = job.report("run")
    losses = [line["listwise"] for line in logged(report) if "listwise" in line]
    assert sum(losses[-4:]) < sum(losses[:4])
    assert CrossEncoder(report["model"]).predict([("a", "b")]).shape == (1,)
    assert "freeze its new head" in job.refusal("run", "--set", "train.lora={}")


def test_the_first_stage_may_be_another_jobs_current_model(job, bert):
    collection(job, first_stage="job:finder", depth=3, train={"steps": 1})
    assert "no current model" in job.refusal()
    finder = Project(job.folder, job.store, bert, "retrieval")
    finder.file = job.folder / "finder.yaml"
    for seed in (0, 1):
        collection(finder, seed=seed, gate=False, train={"steps": 4, "lr": 0.03, "rows_per_step": 4})
        first, report = run_file(finder.report("run")["metrics"]["after"]), job.report("run")
        assert report["outcome"] != "unchanged"
        assert {q: set(hits) for q, hits in run_file(report["metrics"]["after"]).items()} == {
            q: set(list(hits)[:3]) for q, hits in first.items()
        }
    assert job.report("run")["outcome"] == "unchanged"


def test_documents_give_it_mined_negatives_from_other_documents(job):
    pages.folder(job, depth=10, train={"steps": 2, "lora": {}, "precision": "bf16"})
    assert max(len(each.passages) for batch in batches(job) for each in batch["lists"]) == 8
    after = job.report("run")["metrics"]["after"]
    assert (after["documents"], after["baselines"]["first_stage"]["ndcg@10"]) == (24, 1)
    scores = [score for hits in run_file(after, 2).values() for score in hits.values()]
    assert any(float(torch.tensor(score).bfloat16()) != score for score in scores)


def test_what_it_cannot_learn_from_is_refused(job):
    assert "No training query has a negative" in job.job(pairs(9), mine=None).refusal("run")
    assert "gives a reranker no negatives" in job.job([{"text": "a b c d"}], augment=["crop"]).refusal()
    classifier = tiny.save_encoder(job.folder / "m", "AutoModelForSequenceClassification", num_labels=3)
    assert "gives 3 scores" in job.job(pairs(9, 1), model=classifier).refusal("run")


def test_a_run_with_dropout_resumes_exactly(job, monkeypatch):
    dropout = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2}
    model = tiny.save_encoder(job.folder / "m", "AutoModelForSequenceClassification", num_labels=1, **dropout)
    job.job(pairs(20, 2), model=model, train={"steps": 4, "lr": 0.01, "checkpoint_every": 2})
    interrupt(job, monkeypatch, 3)
    assert weights(job.report("run")) == weights(uninterrupted(job))


def test_two_ranks_with_unequal_work_train_what_one_does(job):
    job.job(pairs(9, 2), train={"steps": 2, "rows_per_step": 3, "lr": 0.01, "device": "cpu"})
    one = load_file(Path(uninterrupted(job)["model"], "model.safetensors"))
    two = job.report("run", "--set", "train.devices=2", "--set", "train.parallel=fsdp")
    key = "bert.encoder.layer.0.output.dense.weight"
    torch.testing.assert_close(
        load_file(Path(two["model"], "model.safetensors"))[key], one[key], atol=2e-3, rtol=0
    )


def test_a_client_gets_its_scores_from_onnx_and_a_broken_file_is_caught(job):
    report = job.job(
        pairs(30, 1), holdout=0.3, seq_len=24, export=["onnx"], train={"steps": 2, "lr": 0.01}
    ).report("run")
    (export,) = report["exports"]
    assert (export["error"], export["agreement"]) == (None, pytest.approx(1))
    file, texts = Path(export["path"]), [("A river?", "Stone " * 99), ("Émile's piano", "a")]
    encoded = Tokenizer.from_file(str(file.with_name("tokenizer.json"))).encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {name: [getattr(each, field) for each in encoded] for name, field in fields.items()}
    (scores,) = onnxruntime.InferenceSession(file).run(None, inputs)
    assert scores[:, 0] == pytest.approx(CrossEncoder(report["model"], **RAW).predict(texts), abs=1e-4)

    graph = onnx.load(file)
    matrix = next(each for each in graph.graph.initializer if list(each.dims) == [16, 32])
    matrix.raw_data = onnx.numpy_helper.to_array(matrix)[::-1].tobytes()
    onnx.save(graph, file)
    held_out = HeldOut(*read_manifest(report["manifest"]), [], None, "cpu")
    with pytest.raises(JobError, match="differ by up to"):
        check_reranker(file, Model("", Path(report["model"]), None), held_out, 1e-4)


@pytest.mark.parametrize("style", ["bert", "roberta"])
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 20), st.integers(1, 20), st.integers(6, 30))
def test_a_pair_has_the_tokenizers_own_ids(style, query_words, passage_words, limit):
    backend = Tokenizer.from_str(tiny._word_pieces().backend_tokenizer.to_str())
    if style == "roberta":
        backend.post_processor = processors.RobertaProcessing(("[SEP]", 102), ("[CLS]", 101))
    encoder = PairEncoder(PreTrainedTokenizerFast(tokenizer_object=backend), limit)
    backend.no_padding()
    backend.no_truncation()
    texts = "river " * query_words, "stone " * passage_words
    pair = encoder.encode(*(TokenizedText(np.array(backend.encode(text).ids), "", text) for text in texts))
    backend.enable_truncation(limit)
    assert (pair.ids.tolist(), pair.types.tolist()) == (
        backend.encode(*texts).ids,
        backend.encode(*texts).type_ids,
    )
