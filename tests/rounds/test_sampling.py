"""Rollouts that the job samples and rewards itself."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.plugin import Drop, Notes
from headrace.plugin.examples import Prompt
from headrace.plugins.language.generation import Generator
from headrace.plugins.language.learner import LanguageLearner
from headrace.plugins.prompts.kind import Prompts
from headrace.plugins.rollouts.learner import PolicyLearner
from tests import tiny
from tests.chat_server import ChatServer, Raw
from tests.erasure.traces import holders
from tests.support import Project, chat
from tests.training.runs import interrupt, logged, uninterrupted, weights
from tests.vllm_stand_in import VllmStandIn

SCORERS = """
import os, signal
from pathlib import Path
from headrace.plugin import Scorer

class Letters(Scorer):
    def score(self, record, reply):
        return sum(each.isascii() and each.islower() for each in reply) / max(len(reply), 1)

class One(Scorer):
    def score(self, record, reply):
        return 1

class Moody(Letters):
    def score(self, record, reply):
        if record["n"] == 3:
            raise RuntimeError("no mood")
        return float("nan") if record["n"] == 4 else super().score(record, reply)

class Fatal(Letters):
    def score(self, record, reply):
        with Path(__file__).with_name("scored").open("a") as file:
            file.write("x")
            if file.tell() == 5 * 16 + 3 and "FATAL" in os.environ:
                os.kill(os.getpid(), signal.SIGKILL)
        return super().score(record, reply)
"""
TRAIN = {"lr": 0.02, "rows_per_step": 4, "max_new_tokens": 3, "device": "cpu"}


def problems(count):
    return [{"prompt": f"Say something about {n}.", "n": n} for n in range(count)]


@pytest.fixture
def job(fresh):
    fresh.kind = "rollouts"
    fresh.write("own.py", SCORERS)

    def write(records=24, train=None, sample=None, **keys):
        keys = {
            "seq_len": 64,
            "scorers": ["own:Letters"],
            "sample": {"group_size": 4} | (sample or {}),
        } | keys
        return fresh.job(
            problems(records) if isinstance(records, int) else records, train=TRAIN | (train or {}), **keys
        )

    return write


def steps(report):
    return [line for line in logged(report) if "loss" in line]


def test_a_job_and_a_scorer_raise_the_reward_on_unseen_prompts(job, page):
    project = job(120, {"kl": 0.001, "epochs": 2}, {"group_size": 8}, holdout=0.2, gate={"significant": True})
    report = project.report("run")
    assert (report["promoted"], report["gate"]["metric"]) == (True, "reward")
    assert report["metrics"]["after"]["reward"] > 0.9 > report["metrics"]["before"]["reward"]
    lines = steps(report)
    assert {"reward", "kl", "entropy", "length", "clipped", "cut_off"} <= lines[0].keys()
    assert lines[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert lines[3]["kl"] > 0.01
    assert report["rounds"]["count"] == report["steps"]
    assert report["rounds"]["records"]["read"] == 2 * 8 * report["records"]["kept"]
    page.goto(Path(report["report"]).as_uri())
    assert [each.split(" mean")[0] for each in page.locator(".pair h3").all_inner_texts()] == [
        "Round 1",
        f"Round {report['steps']}",
    ]
    assert "Say something about" in page.locator(".sampled").first.inner_text()
    assert project.report("run")["outcome"] == "unchanged"


def test_the_sampled_ids_and_logprobs_are_trained_as_they_are(job, monkeypatch):
    drawn, batches = [], []
    sample, terms = LanguageLearner.sample_replies, PolicyLearner.terms
    monkeypatch.setattr(LanguageLearner, "sample_replies", lambda *a: drawn.append(sample(*a)) or drawn[-1])
    monkeypatch.setattr(
        PolicyLearner, "terms", lambda self, batch: batches.append(batch) or terms(self, batch)
    )
    train, sampling = (
        {"max_new_tokens": 30, "steps": 2},
        {"temperature": 0.7, "steps_per_round": 2, "group_size": 8},
    )
    report = job(8, train, sampling, seq_len=80, drop_zero_advantage=False).report("run")
    (draws,), tokenizer = drawn, tiny.small_tokenizer()
    rows = [row for batch in batches for row in zip(batch["labels"], batch["logprobs"], strict=True)]
    assert [labels[labels >= 0].tolist() for labels, _ in rows] == [draw.ids for draw in draws]
    assert [logprobs[labels >= 0].tolist() for labels, logprobs in rows] == [draw.logprobs for draw in draws]
    assert any(tokenizer.encode(tokenizer.decode(draw.ids)) != draw.ids for draw in draws)
    assert all(draw.is_truncated != (draw.ids[-1] == tokenizer.eos_token_id) for draw in draws)
    (cut_off,) = (count for note, count in report["rounds"]["notes"].items() if "cut off" in note)
    assert 0 < cut_off == sum(draw.is_truncated for draw in draws) < len(draws)
    first, second = steps(report)
    assert (first["ratio"], first["clipped"], first["age"]) == (pytest.approx(1, abs=1e-4), 0, 0)
    assert (second["clipped"] > 0, second["age"]) == (True, pytest.approx(1))


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_replies_follow_the_models_distribution_and_depend_only_on_their_seed(tmp_path, architecture):
    """Mistral's window is shorter than the prompt, so it takes the padded path."""
    window = {"sliding_window": 2} if architecture == "mistral" else {}
    folder = tiny.save_model(tmp_path, architecture, tiny.small_tokenizer(), **window)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    generator, prompt = Generator(model, torch.float32, list(range(40)), None), Prompt((5, 6, 7), 3)
    draws = generator.sample([prompt] * 1000, range(1000), 0.3)
    with torch.no_grad():
        for draw in draws[:20]:
            logits = model(torch.tensor([[*prompt.ids, *draw.ids]])).logits[0, 2:-1]
            expected = (logits / 0.3).log_softmax(-1)
            assert draw.logprobs == pytest.approx(expected[range(len(draw.ids)), draw.ids].tolist(), abs=1e-4)
    counts = torch.bincount(torch.tensor([draw.ids[0] for draw in draws]), minlength=expected.shape[1])
    assert (counts / 1000 - expected[0].exp()).abs().max() < 0.04
    assert generator.sample([Prompt((9,), 3), prompt], [0, 7], 0.3)[1].ids == draws[7].ids


def test_weights_combine_scorers_and_decide_what_retrains(job):
    def run(weight, *others):
        scorers = [{"use": "own:Letters", "weight": weight}, {"use": "own:One", "weight": 2}, *others]
        return job(scorers=scorers, holdout=0.3, train={"steps": 1}).report("run")

    first = run(0.5)
    after = first["metrics"]["after"]
    assert after["reward"] == pytest.approx(0.5 * after["own:Letters"] + 2)
    assert 2 < steps(first)[0]["reward"] < 2.5
    assert run(0.5, {"use": "json", "weight": 0})["model"] == first["model"] != run(0.6)["model"]


def test_groups_without_variance_and_scorers_that_raise_are_counted(job):
    result = job(8, scorers=["own:Moody"], shuffle=False).cli("run", "--json")
    assert json.loads(result.out)["rounds"]["records"]["dropped"]["the scorer own:Moody raised"] == 8
    assert result.err.count("RuntimeError('no mood')") == 1
    result = job(8, scorers=["own:One"]).cli("run", "--json")
    rounds = json.loads(result.out)["rounds"]
    assert (rounds["notes"]["groups without variance"], rounds["records"]["dropped"]) == (
        8,
        {"zero advantage": 32},
    )
    assert ("No reply was trained" in result.err, json.loads(result.out)["outcome"]) == (True, "held")
    assert job(6, {"rows_per_step": 1}, scorers=["own:Moody"]).report("run")["steps"] == 6
    assert "failed on every reply" in job(problems(4)[3:], scorers=["own:Moody"]).refusal("run")
    always = [each | {"n": 3} for each in problems(40)]
    assert "16 prompts in a row" in job(always, scorers=["own:Moody"]).refusal("run")
    assert "fields: {reference: KEY}" in job(scorers=["number"]).refusal("run")


def test_a_judge_that_gives_no_verdict_costs_a_reply_and_one_that_is_down_ends_the_attempt(job, monkeypatch):
    monkeypatch.setattr("headrace.models.api_client.RETRY_DELAYS", (0,))
    with ChatServer() as server:
        project = job(4, scorers=[{"use": "judge", "url": server.url, "rubric": "Be kind."}])
        server.answer = lambda request: "Hm." if "about 1." in str(request) else "Verdict: pass"
        assert project.report("run")["rounds"]["records"]["dropped"]["the scorer judge raised"] == 4
        server.answer = lambda _: Raw(503)
        result = project.cli("run", "--set", "seed=1")
    assert (result.code, "answers 503" in result.err) == (1, True)


def test_a_killed_run_loses_and_repeats_no_round(job):
    project = job(32, {"checkpoint_every": 3}, scorers=["own:Fatal"])
    command = [sys.executable, "-m", "headrace", *project.arguments("run", "--direct", "--workers", 1)]
    assert (
        subprocess.run(command, env=os.environ | {"FATAL": "1"}, capture_output=True).returncode
        == -signal.SIGKILL
    )
    result = project.cli("run", "--json")
    assert [line.split()[1] for line in result.err.splitlines() if "replayed" in line] == ["4", "5"]
    assert len((project.folder / "scored").read_text()) == 8 * 16 + 3
    report, expected = json.loads(result.out), uninterrupted(project)
    assert not list(project.store.glob("runs/*/samples/draws/*"))
    assert (report["rounds"], weights(report)) == (expected["rounds"], weights(expected))


@settings(max_examples=4)
@given(st.integers(1, 3), st.integers(1, 4), st.integers(0, 5))
def test_a_run_resumes_exactly_within_a_round_too(
    tmp_path_factory, small, steps_per_round, checkpoint_every, at
):
    folder = tmp_path_factory.mktemp("resume")
    project = Project(folder, folder / "store", small, "rollouts")
    project.write("own.py", SCORERS)
    train = TRAIN | {"checkpoint_every": checkpoint_every, "kl": 0.1}
    sample = {"group_size": 2, "steps_per_round": steps_per_round}
    project.job(problems(22), seq_len=64, scorers=["own:Letters"], sample=sample, train=train)
    with pytest.MonkeyPatch.context() as patch:
        interrupt(project, patch, at)
    report, expected = project.report("run"), uninterrupted(project)
    assert report["rounds"] == expected["rounds"]
    assert [line["loss"] for line in steps(report)] == pytest.approx(
        [line["loss"] for line in steps(expected)], abs=1e-4
    )


def test_trace_replay_and_erasure_know_the_prompts(job):
    marker, train = "ZQXJKV7391", {"start_from": "current", "replay": 1}
    job(8, train, gate=False).report("run")
    project = job([*problems(9), {"prompt": f"Who is {marker}?"}], train, gate=False)
    second = project.report("run")
    assert (second["training"]["new_records"], second["rounds"]["records"]["read"]) == (2, 4 * 4)
    assert project.report("trace", "--record", "data.jsonl:10")["records"][0]["steps"] == [1]
    assert project.report("erase", "--match", marker, "--yes")["runs"] == [Path(second["model"]).parent.name]
    assert holders(marker, project.store) == []
    assert project.report("run")["training"]["new_records"] == 1


@pytest.mark.parametrize(
    "raw",
    [
        {"prompt": "2+2?", "reference": 4},
        {"question": "2+2?", "answer": "4"},
        {"Problem": "2+2?", "Ground truth": 4, "reference": ""},
        {
            "prompt": [{"role": "user", "content": "2+2?"}],
            "completion": [{"role": "assistant", "content": "4"}],
        },
        chat("2+2?", "4"),
    ],
)
def test_a_prompt_and_its_reference_are_read_from_the_usual_keys(job, raw):
    (sample,) = job([raw]).inspect()
    expected = tiny.small_tokenizer().apply_chat_template(
        chat("2+2?")["messages"], add_generation_prompt=True
    )
    assert (sample["input_ids"], sample["reference"], sample["trained"]) == (expected["input_ids"], "4", [])


VALUES = st.sampled_from(
    [None, "", "a", 3, [], ["a"], {}, {"a": 1}, chat("a")["messages"], chat("a", "b")["messages"]]
)


@settings(max_examples=300)
@given(
    st.dictionaries(
        st.sampled_from(["prompt", "messages", "input", "text", "answer", "history", "system"]), VALUES
    )
)
def test_any_record_is_a_prompt_or_is_dropped(raw):
    try:
        messages = Prompts.parse(raw, Prompts.Options(), Notes()).prompt.messages
    except Drop:
        return
    assert any(message.content for message in messages)
    assert not any(message.is_trained for message in messages)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"scorers": []}, "need a reward"),
        ({"train": {"scorer": "own:One"}}, "comes from `scorers`"),
        ({"sample": {"group_size": 1}}, "sample.group_size"),
        ({"sample": {"url": "http://127.0.0.1:9/v1"}}, "train.lora"),
        ({"sources": [{"path": "data.jsonl", "kind": "rollouts"}]}, "all sources are prompts"),
        ({"train": {"reference": "x"}}, "set `kl`"),
        (
            {"sample": {"url": "http://127.0.0.1:9/v1"}, "train": {"lora": {}}, "model": "job:a"},
            "another job's",
        ),
        ({"seq_len": 8}, "no room for a reply"),
    ],
)
def test_a_job_that_cannot_work_is_refused(job, keys, words):
    assert words in job(**keys).refusal()


def test_null_turns_sampling_off(job):
    assert "add `sample: {}`" in job().refusal("prepare", "--set", "sample=null")


def test_a_server_samples_with_each_rounds_adapter(job, small):
    with VllmStandIn(small) as server:
        project = job(12, {"lora": {"rank": 2}, "lr": 0.1}, {"url": server.url, "temperature": 0.5})
        result = project.cli("run", "--json")
        lines = steps(json.loads(result.out))
        # The ratio is 1 only if the server had the weights of that very step.
        assert [line["ratio"] for line in lines] == pytest.approx([1] * 3, abs=1e-3)
        assert (len(set(server.loaded)), len(server.requests), server.adapters) == (3, 12, {})
        assert "differ from the trainer's" not in result.err
        server.has_processed_logprobs = False
        assert "processed_logprobs" in project.cli("run", "--set", "seed=1").err
        server.gives_ids = False
        assert "return_token_ids" in project.refusal("run", "--set", "seed=2")
        server.takes_adapters = False
        assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in project.refusal("run", "--set", "seed=3")


def test_in_bf16_the_trainer_gives_the_samplers_logprobs(job):
    train = {"precision": "bf16", "kl": 0.1, "steps": 1}
    (line,) = steps(job(4, train, {"temperature": 0.7}).report("run"))
    assert (line["ratio"], line["kl"]) == pytest.approx((1, 0), abs=0.02)
