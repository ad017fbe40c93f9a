"""`keep: best`, `patience`, the validation split, and what can be done with a checkpoint."""

import json
from pathlib import Path

import pytest

from headrace import load
from headrace.manifest import find_validation
from tests.evaluation.colours import colour_job, colours, replies
from tests.plugins.retrieval.data import pairs
from tests.support import sums
from tests.training.runs import interrupt, logged, uninterrupted, weights

PEAKING = """
from pathlib import Path
from headrace.plugin import Scorer

class Peaking(Scorer):
    '''Is best for the replies of the second evaluation in training.'''

    def score(self, record, reply):
        runs = Path(__file__).parent.glob("*/runs/*/run.json")
        run = max(runs, key=lambda p: p.stat().st_mtime, default=None)
        return -abs(len(list(run.parent.glob("evaluations/step-*/replies.jsonl"))) - 1) if run else -9
"""


def peaking_job(project, **train):
    project.write("peaking.py", PEAKING)
    train = {
        "steps": 12,
        "eval_every": 2,
        "checkpoint_every": 1,
        "keep_checkpoints": 1,
        "decay": "none",
    } | train
    return colour_job(project, train | {"warmup": 0}, scorers=["peaking:Peaking"], holdout=0.2, gate=False)


def test_the_best_checkpoint_becomes_the_model(fresh):
    report = peaking_job(fresh, keep="best").report("run")
    assert report["steps"] == 4
    assert max(line["step"] for line in logged(report)) == 12
    assert weights(report) == weights(uninterrupted(peaking_job(fresh, keep="best", steps=4)))


def test_patience_stops_early_also_after_an_interruption(fresh, monkeypatch):
    job = peaking_job(fresh, patience=2)
    interrupt(job, monkeypatch, at=7)
    report = job.report("run")
    assert (report["steps"], max(line["step"] for line in logged(report))) == (4, 8)
    assert weights(report) == weights(uninterrupted(job))


def test_the_records_that_choose_are_neither_trained_nor_judged(fresh):
    job = colour_job(fresh, {"steps": 2, "keep": "best"}, sources=["data.jsonl"], holdout=0.2)
    report = job.report("run")
    judged = {line["messages"][0]["content"] for line in replies(report["metrics"]["after"])}
    folder = next(fresh.store.glob("runs/*/evaluations/step-*"))
    choosing = {line["messages"][0]["content"] for line in replies({"files": folder})}
    trained = {text.split("\n")[1].removesuffix("<|im_end|>") for text in job.texts()["train"]}
    assert min(map(len, (judged, choosing, trained))) > 10
    assert sorted([*judged, *choosing, *trained]) == sorted(c["messages"][0]["content"] for c in colours(150))
    plain = job.report("evaluate", "--set", "train.keep=last")["metrics"]
    assert {line["messages"][0]["content"] for line in replies(plain)} == judged


def test_an_embedder_keeps_its_best_too(search):
    train = {"steps": 4, "rows_per_step": 4, "keep": "best", "eval_every": 2, "lr": 0.01}
    report = search.job(pairs(60, 1), holdout=0.2, train=train, gate=False).report("run")
    scores = {
        line["step"]: line["validation/ndcg@10"] for line in logged(report) if "validation/ndcg@10" in line
    }
    assert scores[report["steps"]] == max(scores[2], scores[4])


def test_without_validation_records_there_is_nothing_to_choose_by(fresh):
    assert "holdout" in fresh.job(sums(20), train={"keep": "best"}).refusal("run")


def test_a_run_of_very_few_steps_names_the_key_to_change(fresh):
    message = fresh.job(sums(60), seq_len=1024).cli("run").err
    assert "only 1 step" in message
    assert "Lower `train.rows_per_step`" in message


@pytest.mark.parametrize("train", [{}, {"lora": {"rank": 2}}])
def test_a_checkpoint_of_an_unfinished_run_is_listed_scored_and_tried(fresh, monkeypatch, train):
    train = train | {"checkpoint_every": 4, "decay": "none", "warmup": 0}
    job = colour_job(fresh, train | {"steps": 4}, gate=False)
    finished = job.report("run")
    interrupt(colour_job(fresh, train | {"steps": 9}, gate=False), monkeypatch, at=6)
    status = job.report("status")
    (run,) = status["unfinished"]
    assert (run["continues"], run["settings"]) == (True, {"train.steps": 9})
    assert status["runs"][0]["settings"] == {"train.steps": 4}
    checkpoint = next(path for path in run["checkpoints"] if path.endswith("4"))
    assert checkpoint in job.cli("status").out
    metrics = job.report("evaluate", "--model", checkpoint)["metrics"]
    assert metrics["loss"] == pytest.approx(finished["metrics"]["after"]["loss"], rel=1e-4)
    tried = json.loads(job.cli("generate", "500 B", "--model", checkpoint, "--max-tokens", 8, "--json").out)
    assert tried["text"] == replies(metrics)[0]["reply"]


def test_what_the_starting_model_has_seen_chooses_nothing(fresh):
    job = colour_job(fresh, {"start_from": "current"}, holdout=0.2, gate=False)
    job.report("run")
    flags = "--set", "train.lr=1e-9,1e-8"
    assert "was trained on all" in job.refusal("sweep", *flags)
    fresh.write("data.jsonl", colours(150) + colours(60, 200, dict.fromkeys("RGB", "new")))
    metrics = job.report("sweep", *flags)["variants"][0]["metrics"]
    assert metrics["exact_match"] == 0 < metrics["sources"]["data.jsonl"]["exact_match"]
    report = job.report("run", "--set", "train.lr=1e-9", "--set", "train.patience=1")
    assert {line.get("validation/exact_match") for line in logged(report)} == {None, 0}


def test_a_metric_that_cannot_choose_fails_before_training(fresh):
    job = colour_job(fresh, scorers=["tool_calls"], holdout=0.2)
    assert "applies to no reply in the validation" in job.refusal("sweep", "--set", "seed=1,2")
    assert not list(fresh.store.glob("runs/*/run.json"))


def test_spelling_out_the_default_of_keep_retrains_nothing(fresh):
    job = colour_job(fresh, {"steps": 2, "patience": 2}, holdout=0.2)
    assert job.report("run")["model"] == job.report("run", "--set", "train.keep=best")["model"]


def test_decontamination_protects_the_validation_split(fresh):
    passages = [" ".join(f"w{n // 2}x{word}" for word in range(20)) for n in range(80)]
    records = [{"text": f"{passage} end{n}"} for n, passage in enumerate(passages)]
    job = fresh.job(records, kind="text", holdout=0.2, decontaminate=True, train={"keep": "best"})
    validation = find_validation(Path(job.manifest()))
    starts = [
        {
            tuple(ids[:12].tolist())
            for batch in load(validation, split=split, epochs=1)
            for row, lengths in zip(batch["input_ids"], batch["lengths"], strict=True)
            for ids in row[: sum(lengths)].split(lengths)
        }
        for split in ("train", "held_out")
    ]
    assert all(starts)
    assert starts[0].isdisjoint(starts[1])
