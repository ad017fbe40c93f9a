"""The example's converter on the real leaderboard, with a server that plants errors in its calls."""

import copy
import json

import pytest

from tests.chat_server import ChatServer
from tests.evaluation.colours import replies
from tests.support import ROOT, Project, real

NAMES = ("simple_python", "multiple", "irrelevance")


def change_first(change):
    def planted(calls):
        name, arguments = calls[0]
        key = next(iter(arguments), "absent")
        return [(name, change(copy.deepcopy(arguments), key))]

    return planted


ERRORS = {
    "another tool": lambda calls: [("other", calls[0][1])],
    "no call": lambda calls: [],
    "a second call": lambda calls: calls * 2,
    "another value": change_first(lambda arguments, key: arguments | {key: "planted"}),
    "another type": change_first(lambda arguments, key: arguments | {key: [arguments.get(key)]}),
    "an extra argument": change_first(lambda arguments, key: arguments | {"planted": 1}),
    "a missing argument": change_first(
        lambda arguments, key: {k: v for k, v in arguments.items() if k != key}
    ),
    "malformed arguments": lambda calls: [(calls[0][0], json.dumps(calls[0][1])[:-1])],
}


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory, small):
    project, data = (
        Project(tmp_path_factory.mktemp("bfcl"), tmp_path_factory.mktemp("store"), small),
        real("chat/bfcl"),
    )
    project.write("bfcl.py", (ROOT / "examples/bfcl/bfcl.py").read_text())
    sources = [{"name": name, "path": data / f"BFCL_v4_{name}.json", "role": "eval"} for name in NAMES]
    for source in sources:
        answers = data / "possible_answer" / source["path"].name
        source["converter"] = {
            "use": "bfcl:Requests",
            "answers": answers.as_uri() if answers.exists() else None,
        }
    scorers = ["tool_calls", {"use": "bfcl:Accepted", "name": "accepted"}]
    template = ROOT / "examples/bfcl/chatml.jinja"
    project.job(sources=sources, scorers=scorers, chat_template=template, seq_len=8192, dedup="none")
    with ChatServer() as server:
        lines = replies(project.report("evaluate", "--model", server.url)["metrics"])
        references = {json.dumps([each["messages"], each["tools"]]): each["reference"] for each in lines}

        def run(plant):
            def answer(request):
                reference = references[json.dumps([request["messages"], request["tools"]])]
                calls = plant([(call["name"], call["arguments"]) for call in reference.get("tool_calls", ())])
                functions = [
                    {"name": n, "arguments": a if isinstance(a, str) else json.dumps(a)} for n, a in calls
                ]
                return {
                    "content": None if calls else "No.",
                    "tool_calls": [{"function": each} for each in functions],
                }

            server.answer = answer
            return project.report("evaluate", "--model", server.url, "--no-cache")["metrics"]

        yield run


def test_the_reference_calls_score_1(evaluate):
    metrics = evaluate(lambda calls: calls)
    assert [metrics["sources"][name]["prompts"] for name in NAMES] == [400, 200, 240]
    assert (metrics["tool_calls"], metrics["tool_calls/names"], metrics["accepted"]) == (1, 1, 1)
    assert metrics["tool_calls/valid"] > 0.98  # a few of the leaderboard's answers break their own schema


@pytest.mark.parametrize("error", ERRORS)
def test_a_planted_error_scores_0(evaluate, error):
    metrics = evaluate(lambda calls: ERRORS[error](calls) if calls else [("uncalled_for", {})])
    assert metrics["tool_calls"] == 0
    if error != "a missing argument":  # the leaderboard lets some be left out
        assert metrics["accepted"] == 0
