"""`evaluate` on an OpenAI-compatible server, and the `judge` scorer."""

import json
import threading
import time
from email.utils import formatdate
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.models.api_client import parse_retry_after
from tests.chat_server import ChatServer, Raw
from tests.evaluation.colours import UNTRAINED, colour_job, replies, right_colour


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("headrace.models.api_client.RETRY_DELAYS", (0, 0, 0, 0))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with ChatServer() as running:
        yield running


def judged(project, server, **keys):
    judge = {"use": "judge", "url": server.url, "rubric": "It is {kind}.", **keys}
    return colour_job(project, UNTRAINED, scorers=[judge])


def test_a_server_is_scored_on_the_same_prompts_and_asked_once(fresh, server):
    server.answer = lambda request: f"<think>Hm.</think> {right_colour(request).replace('blue', 'red')}\n"
    job = colour_job(fresh)
    metrics = job.report("evaluate", "--model", server.url)["metrics"]
    assert metrics["exact_match"] == pytest.approx(2 / 3)
    assert metrics["exact_match/macro_f1"] == pytest.approx((2 / 3 + 1 + 0) / 3)
    assert metrics["exact_match/confusions"] == [{"reference": "blue", "reply": "red", "count": 10}]
    local = replies(job.report("evaluate")["metrics"])
    assert [line["messages"] for line in replies(metrics)] == [line["messages"] for line in local]
    assert {(each["model"], each["temperature"], each["max_tokens"]) for each in server.requests} == {
        ("only", 0, 8)
    }
    server.answer = right_colour
    assert "30 of 30 replies are from the cache" in job.cli("evaluate", "--model", server.url).err
    assert len(server.requests) == 30
    assert job.report("evaluate", "--model", server.url, "--no-cache")["metrics"]["exact_match"] == 1


def test_one_of_several_models_must_be_named(fresh, server):
    server.models, server.answer = ["a", "b"], lambda r: right_colour(r) if r["model"] == "b" else "?"
    job = colour_job(fresh)
    assert "lists 2 models" in job.refusal("evaluate", "--model", server.url)
    for name, accuracy in ("a", 0), ("b", 1):
        metrics = job.report("evaluate", "--model", server.url, "--model-name", name)["metrics"]
        assert metrics["exact_match"] == accuracy
    assert "404" in job.refusal("evaluate", "--model", server.url.removesuffix("/v1"))
    assert "needs `scorers`" in job.refusal("evaluate", "--model", server.url, "--set", "scorers=[]")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (Raw(500, "Out of memory."), "answers 500 Internal Server Error: 'Out of memory.'"),
        (Raw(400, "Too long."), "answers 400"),
        (Raw(302, "", (("Location", "/v2"),)), "answers 302"),
        (Raw(429, "", (("Retry-After", 9999),)), "asks to wait 9,999 seconds"),
        (Raw(200, "<html>Log in</html>"), "unlike OpenAI's API"),
        (Raw(200, '{"choices": []}'), "unlike OpenAI's API"),
        ({"content": 7}, "unlike OpenAI's API"),
        ({"role": "assistant"}, "without `content`"),
        ({"content": None, "tool_calls": []}, "without `content`"),
        (None, "cannot be reached"),
        ("stall", "no answer within 2 seconds"),
    ],
)
def test_a_faulty_server_gives_a_clear_error_and_finished_replies_are_kept(fresh, server, fault, message):
    def answer(request):
        if not request["messages"][0]["content"].startswith("529"):
            return right_colour(request)
        return server.stall() if fault == "stall" else fault

    server.answer, job = answer, colour_job(fresh)
    result = job.cli("evaluate", "--model", server.url, "--timeout", 2 if fault == "stall" else 60)
    assert result.code in (1, 2)
    assert message in result.err
    assert "29 of 30 replies are kept" in result.err
    assert "Traceback" not in result.err
    server.answer, server.requests = right_colour, []
    assert job.report("evaluate", "--model", server.url)["metrics"]["exact_match"] == 1
    assert len(server.requests) == 1


def test_a_key_that_the_api_calls_unsupported_is_replaced(fresh, server):
    refusal = json.dumps({"error": {"param": "max_tokens", "code": "unsupported_parameter"}})
    server.answer = lambda request: Raw(400, refusal) if "max_tokens" in request else right_colour(request)
    assert colour_job(fresh).report("evaluate", "--model", server.url)["metrics"]["exact_match"] == 1
    assert server.requests[-1]["max_completion_tokens"] == 8


def test_the_judge_sees_the_case_as_data_and_is_asked_once(fresh, server):
    def verdict(request):
        case = json.loads(request["messages"][1]["content"])
        return f"Because.\n**Verdict:** {'PASS' if case['reference']['content'] == 'red' else 'fail'}."

    server.answer, job = verdict, judged(fresh, server)
    metrics = job.report("evaluate")["metrics"]
    assert metrics["judge"] == pytest.approx(1 / 3)
    assert replies(metrics)[0]["reasons"]["judge"].startswith("Because.")
    assert "It is {kind}." in server.requests[0]["messages"][0]["content"]
    job.report("evaluate", "--set", "scorers.0.name=again")
    assert len(server.requests) == 30
    job.report("evaluate", "--set", "scorers.0.rubric=Other.")
    assert len(server.requests) == 60


def test_the_judge_keeps_its_concurrency_and_waits_when_told(fresh, server):
    together, times, numbers = threading.Barrier(3), [], count()

    def answer(request):
        times.append(time.monotonic())
        if next(numbers) >= 3:
            return "Verdict: pass"
        together.wait(60)
        return Raw(429, "", (("Retry-After", 1),))

    server.answer = answer
    assert judged(fresh, server, concurrency=3).report("evaluate")["metrics"]["judge"] == 1
    assert server.most_open == 3
    assert times[3] - times[2] >= 1


@pytest.mark.parametrize("fault", [Raw(503), "I cannot say.", "Verdict: pass or fail?"])
def test_a_failed_verdict_is_never_a_score_and_the_model_is_not_trained_twice(fresh, server, fault):
    job = judged(fresh, server)
    job.report("evaluate")
    server.answer = lambda request: fault
    result = job.cli("run", "--set", "train.lr=0.02")
    assert (result.code, "judge" in result.err, job.report("status")["current"]) == (1, True, None)
    assert [run["step"] for run in job.report("status", "--set", "train.lr=0.02")["unfinished"]] == [2]
    server.answer = lambda request: "Verdict: pass"
    result = job.cli("run", "--set", "train.lr=0.02")
    assert (result.code, "Training for" in result.err) == (0, False)


def test_a_key_is_sent_and_never_shown_or_stored(fresh, server, monkeypatch):
    job = judged(fresh, server, api_key="env://JUDGE_KEY")
    assert "JUDGE_KEY" in job.refusal("evaluate")
    monkeypatch.setenv("JUDGE_KEY", "sk-hush")
    server.answer = lambda request: Raw(401, "sk-hush is wrong")
    assert "(key) is wrong" in job.refusal("evaluate")
    server.answer = lambda request: "Verdict: pass"
    job.report("run")
    assert set(server.keys) == {"Bearer sk-hush"}
    assert not any(b"sk-hush" in path.read_bytes() for path in fresh.store.rglob("*") if path.is_file())
    assert "sk-hush" not in judged(fresh, server, api_key="sk-hush").refusal("evaluate")


def test_a_flow_scores_a_server_with_a_key_from_a_secret_block(fresh, server, prefect):
    from prefect.blocks.system import Secret

    Secret(value="sk-block").save("served", overwrite=True)
    server.answer, flags = right_colour, ("--model", server.url, "--api-key", "secret://served")
    assert colour_job(fresh).report("evaluate", *flags, direct=False)["metrics"]["exact_match"] == 1
    assert set(server.keys) == {"Bearer sk-block"}


@given(st.text() | st.floats().map(str))
def test_retry_after_is_a_wait_or_nothing(text):
    seconds = parse_retry_after(text)
    assert seconds is None or seconds >= 0


def test_retry_after_takes_seconds_and_dates():
    assert parse_retry_after(" 12 ") == 12
    assert parse_retry_after(formatdate(0, usegmt=True)) == 0
    assert parse_retry_after(formatdate(time.time() + 9000, usegmt=True)) == pytest.approx(9000, abs=100)


def test_requests_go_through_the_proxy_of_the_environment(fresh, server, monkeypatch):
    server.answer = right_colour
    monkeypatch.setenv("http_proxy", server.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    with ChatServer() as behind:
        flags = "--model", behind.url, "--model-name", "only"
        assert colour_job(fresh).report("evaluate", *flags)["metrics"]["exact_match"] == 1
    assert (len(server.requests), behind.requests) == (30, [])
