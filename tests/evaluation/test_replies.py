"""Generating held-out replies, and scoring, caching, gating and showing them."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

from headrace.plugins.language.learner import LanguageLearner
from tests import tiny
from tests.evaluation.colours import UNTRAINED, colour_job, colours, replies
from tests.plugins.rollouts.data import quiz
from tests.support import chat, sums

CHECKS = """
from headrace.plugin import Scorer, Settings

class Even(Scorer):
    class Settings(Settings):
        strict: bool = False

    def applies_to(self, record):
        return self.settings.strict or record["number"] % 2 == 0

    def score(self, record, reply):
        assert record["messages"][-1]["role"] == "user" and record["reference"].content
        return record.pop("number") % 2 == 0  # each call has a record of its own

class Broken(Scorer):
    def score(self, record, reply):
        return record["absent"]

class Undefined(Scorer):
    def score(self, record, reply):
        return float("nan")
"""


@pytest.fixture
def generated(monkeypatch):
    """The prompts that this process generates for."""
    seen, complete = [], LanguageLearner.complete_prompts

    def noting(self, prompts):
        seen.extend(prompts)
        return complete(self, prompts)

    monkeypatch.setattr(LanguageLearner, "complete_prompts", noting)
    return seen


def test_accuracy_is_gated_and_is_that_of_plain_transformers(fresh):
    report = colour_job(fresh, gate=[{"metric": "exact_match", "significant": True}]).report("run")
    before, after = report["metrics"]["before"], report["metrics"]["after"]
    assert before["exact_match"] == 0
    assert after["exact_match"] == after["sources"]["test.jsonl"]["exact_match"] > 0.9
    assert after["loss"] < before["loss"]
    assert report["promoted"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(report["model"])
    model = transformers.AutoModelForCausalLM.from_pretrained(report["model"])
    for line in replies(after):
        inputs = tokenizer.apply_chat_template(
            line["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(ids, skip_special_tokens=True) == line["reply"]


def test_a_model_that_answers_no_better_is_refused_whatever_its_loss(fresh):
    job = colour_job(fresh, {"steps": 2, "lr": 0.003}, gate={"metric": "exact_match"})
    assert "exact_match" in (result := job.cli("run")).out + result.err
    (run,) = job.report("status")["runs"]
    assert run["metrics"]["after"]["loss"] < run["metrics"]["before"]["loss"]
    assert not run["current"]


def test_each_reply_has_the_context_that_training_gives_it(fresh, generated):
    record = chat(
        "One?", "First.", "Two?", {"role": "assistant", "content": "No.", "weight": 0}, "Three?", "3."
    )
    job = fresh.job([record], sources=[{"path": "data.jsonl", "role": "eval"}], scorers=["exact_match"])
    metrics = job.report("evaluate", "--set", "train.max_new_tokens=2")["metrics"]
    assert [line["reference"]["content"] for line in replies(metrics)] == ["First.", "3."]
    (ids,), tokenizer = job.ids(), tiny.small_tokenizer()
    for prompt, reference in zip(generated, ("First.", "3."), strict=True):
        assert list(prompt.ids) == ids[: len(prompt.ids)]
        assert tokenizer.decode(ids[len(prompt.ids) :]).startswith(reference)


def test_only_new_prompts_are_generated_and_a_new_scorer_retrains_nothing(fresh, generated):
    job = colour_job(fresh, UNTRAINED)
    model = job.report("run")["model"]
    assert len(generated) == 2 * 30
    fresh.write("checks.py", CHECKS)
    scorers = ["exact_match", "checks:Even", {"use": "checks:Even", "strict": True, "name": "strict"}]
    report = colour_job(fresh, UNTRAINED, scorers=scorers).report("run")
    assert (report["model"], len(generated)) == (model, 2 * 30)
    assert (report["metrics"]["after"]["checks:Even"], report["metrics"]["after"]["strict"]) == (1, 0.5)
    fresh.write("test.jsonl", colours(34, 500))
    assert job.report("evaluate", "--model", model)["metrics"]["prompts"] == 34
    assert len(generated) == 2 * 30 + 4
    job.report("evaluate", "--model", model, "--set", "train.max_new_tokens=3")
    assert len(generated) == 2 * 30 + 4 + 34


def test_gc_keeps_what_scoring_needs(fresh, generated):
    job = colour_job(fresh, UNTRAINED)
    first = job.report("run")
    assert job.cli("gc").code == 0
    again = job.report("run")
    assert (again["parts"]["built"], again["metrics"], len(generated)) == (0, first["metrics"], 2 * 30)


def test_a_damaged_cache_is_generated_again(fresh):
    job = colour_job(fresh)
    first = replies(job.report("evaluate")["metrics"])
    files = [path for path in (fresh.store / "replies").rglob("*") if path.is_file()]
    assert files
    for path in files:
        path.write_bytes(path.read_bytes()[:-9])
    shutil.rmtree(fresh.store / "evaluations")
    assert replies(job.report("evaluate")["metrics"]) == first


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_share_the_prompts_and_give_the_replies_of_one(fresh, generated, parallel):
    job = colour_job(fresh, {"steps": 6, "eval_every": 3, "keep": "best"}, holdout=0.1)
    report = job.report("run", "--set", "train.devices=2", "--set", f"train.parallel={parallel}")
    assert not generated
    job.store = fresh.folder / "other"
    alone = job.report("evaluate", "--model", report["model"])["metrics"]
    assert replies(alone) == replies(report["metrics"]["after"])


def test_the_report_shows_what_broke_and_then_what_was_fixed(fresh, page):
    hostile = {"R": "red", "G": "<i>", "B": "blue"}
    job = colour_job(fresh, gate=False, scorers=["exact_match"])
    fresh.write("test.jsonl", colours(30, 500, hostile))
    fresh.write("data.jsonl", colours(150))
    job.report("run")
    fresh.write("data.jsonl", colours(150, 0, hostile | {"R": "blue"}))
    page.goto(Path(colour_report(fresh)).as_uri())
    assert "10 score lower than the current model's, and 10 higher" in page.inner_text("body")
    cells = [pair.locator("pre").all_inner_texts() for pair in page.locator("section.reply").all()]
    assert cells == [["red", "blue"]] * 10 + [["green", "<i>"]] * 10


def colour_report(project):
    """Runs with a gate that the new model passes, although it breaks as many replies as it fixes."""
    return project.report("run", "--set", "gate={metric: exact_match, margin: -1, tolerance: 1}")["report"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"scorers": ["checks:Broken"]}, "KeyError('absent'), at checks.py:"),
        ({"scorers": ["checks:Undefined"]}, "gave nan"),
        ({"scorers": ["exact_mach"]}, "Did you mean 'exact_match'?"),
        ({"scorers": ["exact_match", "exact_match"]}, "another `name`"),
        ({"scorers": [{"use": "json", "schema": "none.json"}]}, "cannot read the schema"),
        ({"scorers": [{"use": "json", "schema": {"type": "dict"}}]}, "`schema`"),
        ({"scorers": ["tool_calls"], "gate": {"metric": "tool_calls"}}, "applies to none"),
        ({"gate": {"metric": "number"}}, "exact_match"),
        ({"kind": "text"}, "the kind text has none"),
    ],
)
def test_a_fault_in_a_scorer_stops_the_job_before_training(fresh, keys, message):
    fresh.write("checks.py", CHECKS)
    assert message in colour_job(fresh, **keys).refusal("run")
    assert not list(fresh.store.glob("runs/*/checkpoints"))


def test_rollouts_take_scorers_too(fresh):
    records = [record | {"answer": "x"} for record in quiz(20)]
    scorers, train = [{"use": "exact_match", "reference": "answer"}], {"max_new_tokens": 2}
    job = fresh.job(records, kind="rollouts", seq_len=48, holdout=0.3, scorers=scorers, train=train)
    metrics = job.report("evaluate")["metrics"]
    assert metrics["exact_match"] == 0
    assert all(line["messages"][-1]["role"] == "user" for line in replies(metrics))


def test_a_model_with_a_sliding_window_generates_as_it_does_itself(fresh):
    folder = tiny.save_model(fresh.folder / "m", "mistral", tiny.small_tokenizer(), sliding_window=8)
    job = fresh.job(sums(12), model="m", holdout=0.5, scorers=["number"], train={"max_new_tokens": 5})
    tokenizer, model = tiny.small_tokenizer(), transformers.AutoModelForCausalLM.from_pretrained(folder)
    for line in replies(job.report("evaluate")["metrics"]):
        ids = tokenizer.apply_chat_template(line["messages"], add_generation_prompt=True)["input_ids"]
        output = model.generate(torch.tensor([ids]), max_new_tokens=5, do_sample=False)
        assert tokenizer.decode(output[0, len(ids) :]).removesuffix("<|im_end|>") == line["reply"]
