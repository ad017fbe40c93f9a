"""Whole runs on preferences: metrics, the reference, the gate, replay, erasure and chained jobs."""

import gc
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

from headrace.plugins.language import reference
from headrace.plugins.language.logprobs import ModelRunner
from headrace.plugins.preference.losses import KtoLoss, Replies
from headrace.plugins.preference.metrics import HeldOutTally
from headrace.plugins.preference.settings import KtoSettings
from headrace.scores import Scores
from tests import tiny
from tests.erasure.traces import holders
from tests.plugins.preference.data import pair, pairs, thumbs
from tests.support import Project, sums
from tests.training.runs import during_step, interrupt, logged, uninterrupted, weights

TRAIN = {"lr": 0.003, "rows_per_step": 2, "max_new_tokens": 4, "device": "cpu"}


@pytest.fixture
def job(fresh):
    fresh.kind = "preference"

    def write(records, train=None, **keys):
        return fresh.job(records, **{"seq_len": 96, "train": TRAIN | (train or {})} | keys)

    return write


@pytest.fixture
def referred(monkeypatch):
    """The sequences that are scored outside a training step."""
    seen, original = [], ModelRunner.iter_logprobs

    def noting(self, sequences, *arguments, **options):
        seen.extend([] if options.get("is_collective") else sequences)
        return original(self, sequences, *arguments, **options)

    monkeypatch.setattr(ModelRunner, "iter_logprobs", noting)
    return seen


@pytest.mark.parametrize(
    ("objective", "records"), [("dpo", pairs), ("kto", pairs), ("kto", thumbs), ("orpo", pairs)]
)
def test_a_run_learns_the_preference_and_passes_the_gate(job, objective, records):
    train = {"objective": objective, "epochs": 2}
    report = job(records(120), train, holdout=0.3, gate={"significant": objective != "orpo"}).report("run")
    before, after = report["metrics"]["before"], report["metrics"]["after"]
    assert (report["promoted"], report["gate"]["metric"]) == (True, "preference_accuracy")
    assert after["preference_accuracy"] > 0.9
    assert after["margin"] > before["margin"]
    assert objective == "orpo" or (before["preference_accuracy"], before["margin"]) == (0.5, 0)
    assert min(before["reply_length"], after["reply_length"]) > 0
    assert {"preference_accuracy", "margin"} <= logged(report)[0].keys()
    assert "reply_length" in Path(report["report"]).read_text()


def test_raising_every_reply_is_no_gain_where_most_thumbs_are_up():
    is_up = torch.tensor([[1.0, 0.0]] * 9 + [[0.0, 1.0]])
    tally, units = HeldOutTally(KtoLoss(KtoSettings()), ["a"]), Scores()
    tally.add([(0, str(n)) for n in range(10)], Replies(-is_up, -2 * is_up, is_up, 0 * is_up), torch.ones(10))
    metrics = tally.summarize(units)
    assert (metrics["preference_accuracy"], metrics["margin"]) == pytest.approx((0.5, 0), abs=1e-6)
    assert list(map(sum, zip(*units.units["preference_accuracy"].values(), strict=True))) == pytest.approx(
        [5, 10]
    )


def test_the_length_baseline_scorers_and_a_bound_on_length(job):
    records = [pair(f"Say {n}.", *(("long " * 3, "no") if n % 4 else ("no", "long " * 3))) for n in range(12)]
    project = job(pairs(10))
    project.write("test.jsonl", records)
    sources, gate = (
        ["data.jsonl", {"path": "test.jsonl", "role": "eval"}],
        {"metric": "reply_length", "at_most": 1},
    )
    report = job(pairs(10), sources=sources, scorers=["exact_match"], gate=gate).report("run")
    after = report["metrics"]["after"]
    replies = [json.loads(line) for line in Path(after["files"], "replies.jsonl").read_text().splitlines()]
    assert sorted(line["reference"]["content"] for line in replies) == sorted(
        r["chosen"].strip() for r in records
    )
    assert after["reply_length"] == pytest.approx(sum(len(line["reply"]) for line in replies) / 12)
    assert (after["length_baseline"], after["exact_match"], report["promoted"]) == (0.75, 0, False)


@pytest.mark.parametrize(("objective", "per_pair", "moved"), [("dpo", 2, 0), ("kto", 4, 2), ("orpo", 0, 0)])
def test_appended_data_costs_the_reference_only_itself(job, referred, objective, per_pair, moved):
    """Under KTO the first record's unrelated replies are the last one's, so they move."""
    job(pairs(20), {"objective": objective, "epochs": 2}).report("run", "--no-promote")
    assert len(referred) == 20 * per_pair
    referred.clear()
    job(pairs(23), {"objective": objective, "beta": 0.3}).report("run")
    assert len(referred) == 3 * per_pair + moved


@pytest.mark.parametrize(
    "train", [{}, {"lora": {"rank": 2}}, {"lora": {"rank": 2}, "quantize": "nf4"}, {"reference": "copy"}]
)
def test_no_second_model_is_in_memory_during_a_step(job, monkeypatch, train):
    def count_models():
        gc.collect()
        return sum(type(each) is transformers.LlamaForCausalLM for each in gc.get_objects())

    project, counts = job(pairs(10), train), [count_models()]
    tiny.save_model(project.folder / "copy", tokenizer=tiny.small_tokenizer(), initializer_range=0.1)
    during_step(monkeypatch, 0, lambda: counts.append(count_models()))
    first_margin = logged(project.report("run"))[0]["margin"]
    assert counts[1] == counts[0] + 1
    assert (abs(first_margin) < 1e-5) == ("reference" not in train)


def test_a_changed_reference_trains_again_and_a_wrong_one_is_refused(job, smol):
    project = job(pairs(6), {"reference": "other"})
    assert "train.reference: " in project.refusal("run")
    runs = []
    for scale in (0.1, 0.1, 0.3):
        tiny.save_model(project.folder / "other", tokenizer=tiny.small_tokenizer(), initializer_range=scale)
        runs.append(project.report("run")["model"])
    assert runs[0] == runs[1] != runs[2]
    assert "another tokenizer" in job(pairs(6), {"reference": str(smol)}).refusal("run")


@pytest.mark.parametrize("train", [{}, {"lora": {"rank": 2}}])
def test_a_resumed_run_has_its_starting_model_as_the_reference_even_without_the_cache(
    job, monkeypatch, train
):
    project = job(pairs(30), {"checkpoint_every": 2, **train})
    monkeypatch.setattr(reference, "_WINDOW_TOKENS", 300)
    interrupt(project, monkeypatch, 3)
    shutil.rmtree(project.store / "replies")
    assert weights(project.report("run")) == weights(uninterrupted(project))


def test_replay_trace_and_erasure(job):
    marker, train = "ZQXJKV7391", {"start_from": "current", "replay": 1}
    first = job(pairs(20), train, gate=False).report("run")
    project = job([*pairs(24), pair("Who?", "Please.", marker)], train, gate=False)
    second = project.report("run")
    assert (second["training"]["new_records"], second["training"]["replayed_records"]) == (5, 5)
    assert abs(logged(second)[0]["margin"]) < 1e-5  # the reference is the first night's model
    assert project.report("trace", "--record", "data.jsonl:25")["records"][0]["fate"] == "trained"
    erased = project.report("erase", "--match", marker, "--yes")
    assert erased["runs"] == [Path(second["model"]).parent.name]
    assert holders(marker, project.store) == []
    third = project.report("run")
    assert (third["records"]["dropped"], third["training"]["new_records"]) == ({"erased": 1}, 4)
    assert Path(first["model"]).exists()
    assert not Path(second["model"]).exists()


def test_erasing_a_rating_marks_the_model_that_learnt_it_in_another_records_pair(job):
    rows = [("Who?", "ZQXJKV7391", 1), ("Who?", "Me.", 2), ("Who?", "You.", 3)]
    project = job([dict(zip(("prompt", "response", "rating"), row, strict=True)) for row in rows])
    run = Path(project.report("run")["model"]).parent.name
    assert project.report("erase", "--match", "ZQXJKV7391", "--yes")["runs"] == [run]
    assert holders("ZQXJKV7391", project.store) == []
    assert len(project.inspect()) == 1


def test_suspects_are_the_pairs_that_the_current_model_disagrees_with(job):
    assert "The base model is the reference" in job(pairs(4)).cli("suspects").err
    job(pairs(60), {"epochs": 2}, gate=False).report("run")
    flipped = pair("99+99?", "zz 198zzz", "Please: 198!")
    found = job([*pairs(70), flipped], {"epochs": 2}, gate=False).report("suspects")["suspects"]
    assert found[0]["record"] == "data.jsonl:71"


def test_a_job_follows_the_current_model_of_another(job, fresh):
    tuning = Project(fresh.folder / "sft", fresh.store, fresh.model)
    project = job(pairs(10), model="job:sft", gate=False)
    assert "the job 'sft' has no current model" in project.refusal("run")
    bases = []
    for count in (10, 12):
        upstream = tuning.job(sums(count), name="sft", seq_len=96, train=TRAIN, gate=False).report("run")
        report = project.report("run")
        bases.append(json.loads(Path(report["model"]).with_name("run.json").read_text())["base_run"])
        assert (bases[-1], report["outcome"]) == (Path(upstream["model"]).parent.name, "promoted")
        assert project.report("run")["outcome"] == "unchanged"
    assert bases[0] != bases[1]
    assert project.report("plan")["fits"]
    assert "start_from: current" in job(pairs(10), name="own", model="job:own").refusal("run")


def test_pairs_about_images_are_told_apart_by_their_images(job, fresh, vision):
    for colour in ("red", "blue"):
        Image.new("RGB", (8, 8), colour).save(fresh.folder / f"{colour}.png")
    records = [
        pair("<image>Colour?", a, b, images=[f"{a}.png"]) for a, b in (("red", "blue"), ("blue", "red"))
    ]
    report = job(records, {"epochs": 12, "lr": 0.01, "rows_per_step": 1}, model=vision, seq_len=128).report(
        "run"
    )
    assert abs(logged(report)[0]["margin"]) < 1e-4
    assert logged(report)[-1]["margin"] > 0.01


def test_a_resumed_run_on_images_or_ratings_is_not_taken_for_withdrawn(job, fresh, vision, monkeypatch):
    """Their stages give records other identities than parsing does."""
    Image.new("RGB", (8, 8)).save(fresh.folder / "a.png")
    records = [
        {"prompt": "<image>Is it?", "images": ["a.png"], "response": f"{n}", "rating": n} for n in range(4)
    ]
    project = job(records, {"rows_per_step": 1, "steps": 2, "checkpoint_every": 1}, model=vision, seq_len=128)
    interrupt(project, monkeypatch, 1)
    assert project.report("run")["promoted"]


def test_a_corrected_rating_is_new_to_replay(job):
    def run(*ratings):
        records = [
            {"prompt": f"{n // 2}?", "response": f"{n}.", "rating": each} for n, each in enumerate(ratings)
        ]
        return job(records, {"start_from": "current", "replay": 0}, gate=False).report("run")

    run(1, 3, 1, 3)
    assert run(2, 3, 1, 3)["outcome"] == "unchanged"
    assert run(5, 3, 1, 3)["training"]["new_records"] == 1


def test_the_gate_compares_nights_until_the_followed_job_has_a_new_model(job, fresh):
    def run(count, lr):
        return job(pairs(count), {"lr": lr}, model="job:sft", holdout=0.3, gate={}).report("run")

    tuning = Project(fresh.folder / "sft", fresh.store, fresh.model)
    tuning.job(sums(10), name="sft", seq_len=96, train=TRAIN, gate=False).report("run")
    assert run(80, 0.003)["promoted"]
    second = run(81, 1e-9)
    assert (second["promoted"], "current" in second["gate"]["against"]) == (False, True)
    tuning.job(sums(12), name="sft", seq_len=96, train=TRAIN, gate=False).report("run")
    third = run(81, 0.003)
    assert (third["promoted"], third["gate"]["against"]) == (True, "the base model")


def test_an_erasure_reaches_the_runs_that_had_the_marked_model_as_their_reference(job, fresh):
    tuning = Project(fresh.folder / "sft", fresh.store, fresh.model)
    tuning.job(sums(10), name="sft", seq_len=96, train=TRAIN).report("run")
    project = job(pairs(6), {"reference": "job:sft"})
    project.report("run")
    tuning.report("erase", "--record", "data.jsonl:1", "--yes")
    assert "train.reference: it is that of the run" in project.refusal("run")
