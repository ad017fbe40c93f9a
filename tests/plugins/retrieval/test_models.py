import json
from pathlib import Path

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

from headrace.plugins.retrieval.learner import EmbeddingLearner
from tests import tiny
from tests.plugins.retrieval.data import batches, contents, pairs
from tests.training.runs import interrupt, uninterrupted, weights

TRAIN = {"steps": 4, "rows_per_step": 4, "lr": 0.01, "device": "cpu"}


def configured(folder):
    encoder = Transformer(str(tiny.save_encoder(folder.with_name("plain"))))
    modules = [encoder, Pooling(16, "mean", include_prompt=False), Dense(16, 8)]
    SentenceTransformer(modules=modules, prompts={"query": "ask: ", "document": "the text: "}).save(
        str(folder)
    )


@pytest.mark.parametrize(
    ("make", "keys", "pooling"),
    [
        (tiny.save_encoder, {"query_instruction": "ask: ", "pooling": "cls", "normalize": False}, "cls"),
        (
            tiny.save_encoder,
            {"train": TRAIN | {"lora": {"rank": 2}, "activation_checkpointing": True}},
            "mean",
        ),
        (tiny.save_encoder, {"train": TRAIN | {"init": "random"}}, "mean"),
        (configured, {}, "mean"),
        (configured, {"train": TRAIN | {"lora": {"rank": 2}, "whiten": True}}, "mean"),
        (tiny.save_t5, {}, "mean"),
        (tiny.save_model, {}, "lasttoken"),
    ],
)
def test_the_saved_model_gives_the_trained_vectors_in_sentence_transformers(
    search, monkeypatch, make, keys, pooling
):
    make(search.folder / "model")
    search.job(pairs(8), **{"model": "model", "seq_len": 12, "train": TRAIN} | keys)
    (batch,), trained, save = batches(search, 1), [], EmbeddingLearner.save

    def embedding_first(self, folder):
        trained.append(self.module.eval().embed(batch["texts"], None))
        save(self, folder)

    monkeypatch.setattr(EmbeddingLearner, "save", embedding_first)
    loaded = SentenceTransformer(search.report("run")["model"], device="cpu")
    assert loaded[1].pooling_mode == pooling
    for name, encode in (("queries", loaded.encode_query), ("passages", loaded.encode_document)):
        assert torch.allclose(
            encode(contents(batch, name), convert_to_tensor=True), trained[0][batch[name]], atol=1e-4
        )


def test_an_interrupted_run_reaches_the_same_weights_and_is_scored_on_the_way(search, monkeypatch):
    tiny.save_encoder(search.folder / "model", hidden_dropout_prob=0.2)
    train = TRAIN | {"steps": 5, "checkpoint_every": 2, "eval_every": 2, "gradient_cache": True}
    search.job(pairs(30, 3), model="model", holdout=0.2, group_size=2, batching="same_source", train=train)
    interrupt(search, monkeypatch, 3)
    report = search.report("run")
    assert weights(report) == weights(uninterrupted(search))
    run = Path(report["model"]).parent
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines if "held_out/ndcg@10" in line] == [2, 4]
    assert len(list(run.glob("evaluations/*/queries.jsonl"))) == 2


def test_remote_code_runs_only_when_the_job_opts_in(search):
    folder = tiny.save_encoder(search.folder / "model")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    search.write("model/config.json", json.dumps(config))
    search.write(
        "model/own.py",
        f"import transformers\nopen({str(search.folder / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.BertConfig):\n    model_type = 'own'\n"
        "class Model(transformers.BertModel):\n    config_class = Config\n",
    )
    assert "trust_remote_code" in search.job(pairs(9), model="model", holdout=0.5).refusal("evaluate")
    assert not (search.folder / "ran").exists()
    assert search.report("evaluate", "--set", "trust_remote_code=true")["metrics"]["queries"]
    assert (search.folder / "ran").exists()
