"""`where`, `system`, `tools` and `filters`."""

import json

import pytest

from headrace.settings.where import is_met
from tests.plugins.chat.layouts import FUNCTION, NAMED, OPENAI, SCHEMA, TOOLS
from tests.plugins.rollouts.data import quiz
from tests.support import chat, stock_templates, sums


@pytest.mark.parametrize(
    ("condition", "kept", "left_out"),
    [
        ("up", ["up", " Up", ["new", "up"], "['new' 'up']"], ["down", None, "upper"]),
        (4, [4, 4.0, "4", "4.0"], [5, "four", None]),
        (True, [True, "TRUE", "yes", 1], [False, "no", None]),
        (None, [None, "", float("nan")], [0, False]),
        (2**62 + 1, [str(2**62 + 1)], [str(2**62)]),
        (["a", "b"], ["a", "B"], ["c"]),
        ({"at_least": 4, "below": 5}, [4, "4.5"], [3.9, 5, None, ""]),
        ({"not": ["a", "b"]}, ["c", None], ["a"]),
        ({"exists": True}, [0, False, "x"], [None, " "]),
        (
            {"above": "2026-01-31"},
            ["2026-02-01", "2026-01-31T00:30:00Z", 1_800_000_000],
            ["2026-01-31T00:30:00+01:00"],
        ),
    ],
)
def test_conditions(condition, kept, left_out):
    assert [is_met(condition, value) for value in kept + left_out] == [True] * len(kept) + [False] * len(
        left_out
    )


def chosen(project, where, name="data.jsonl", **keys):
    return project.job(sources=[{"path": name, "where": where}], **keys)


def test_where_keeps_the_same_rows_of_a_table_and_counts_the_others(fresh):
    fresh.write(
        "a.csv", "prompt,completion,Thumbs,Rating\nq,a,Up,4\nq,b,down,5\nq,c,up,3\nq,d,up,\nq,e,up,n/a\n"
    )
    job = chosen(fresh, {"thumbs": "up", "rating": {"at_least": 4}}, "a.csv")
    assert job.trained() == [["a<|im_end|>"]]
    report = job.prepare()
    assert report["records"]["dropped"] == {"left out by `where`": 3, "`where` cannot compare it": 1}
    assert (report["unread_keys"], job.drops()[0]["detail"]) == ({}, "its `Thumbs` is 'down'")


def test_where_follows_paths_and_splits_one_file_in_two(fresh):
    fresh.write("data.jsonl", [each | {"meta": {"app.side": n % 2}} for n, each in enumerate(sums(6))])
    sides = [
        {"path": "data.jsonl", "where": {"meta.app.side": side}, "role": role}
        for side, role in enumerate(("train", "eval"))
    ]
    records = fresh.job(sources=sides).prepare()["records"]
    assert (records["kept"], records["held_out"]) == (3, 3)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"thumb": "up"}, "`where` names 'thumb', and no record has that key"),
        ({"n": {"at_lest": 1}}, "Did you mean 'at_least'?"),
        ({"n": {"above": "__import__('os')"}}, "needs a number, or a date"),
        ({"n": [[1]]}, "can be compared only with"),
    ],
)
def test_a_faulty_where_is_refused(fresh, where, message):
    fresh.write("data.jsonl", sums(2))
    assert message in chosen(fresh, where).refusal()


def test_a_plugin_that_has_a_key_named_where_keeps_it(fresh):
    fresh.write("mine.py", SOURCE)
    job = fresh.job(kind="text", sources=[{"path": "x", "use": "mine:Query", "where": "a > 1"}])
    assert "a > 1" in job.trained()[0][0]


SOURCE = """
from headrace.plugin import Origin, Piece, Settings, Source

class Query(Source):
    class Settings(Settings):
        where: str

    def cut(self, context):
        yield Origin("x"), Piece("text", self.settings.where.encode())

    @staticmethod
    def read(piece, notes):
        yield 0, {"text": "If " + piece.data.decode()}
"""


@pytest.mark.parametrize("kind", ["chat", "rollouts"])
def test_system_supplies_replaces_or_removes_the_system_prompt(fresh, kind):
    def samples(own, **keys):
        records = [record | ({"system": own} if own else {}) for record in quiz(2)]
        return [
            (each["input_ids"], each["trained"]) for each in fresh.job(records, kind=kind, **keys).inspect()
        ]

    assert samples("", system="New.") == samples("Old.", system="New.") == samples("New.") != samples("Old.")
    assert samples("Old.", system="") == samples("")
    assert samples("", system="Job.", sources=[{"path": "data.jsonl", "system": "New."}]) == samples("New.")


@pytest.mark.parametrize("content", [TOOLS, {"tools": [FUNCTION]}, [NAMED | {"input_schema": SCHEMA}]])
def test_tools_names_a_file_whose_edit_is_seen(project, content):
    keys = {"chat_template": stock_templates()["qwen3"]}
    expected = project.job([{"messages": OPENAI, "tools": TOOLS}], **keys).ids()
    project.write("tools.json", json.dumps(content, indent=1))
    assert project.job([{"messages": OPENAI}], tools="tools.json", **keys).ids() == expected
    project.write("tools.json", json.dumps(content).replace("tide", "ebb"))
    assert project.prepare()["notes"]["calls to a tool that is not declared"] == 1
    assert "no such file" in project.job(tools="gone.json").refusal()


FILTERS = """
from headrace.plugin import Drop, Filter, Settings
from headrace.plugins.chat.conversation import Conversation

class Clean(Filter):
    record_type = Conversation

    class Settings(Settings):
        word: str = "Please"

    def filter(self, record):
        if record.messages[-1].content.endswith("0."):
            raise Drop("round number")
        record.messages[0].content = record.messages[0].content.replace(self.settings.word, "Now")
        return record

class Censor(Filter):
    def filter(self, record):
        *earlier, last = record.messages
        return Conversation(earlier) if last.content == "bad" else record

class Forgetful(Filter):
    def filter(self, record):
        pass
"""


def test_a_filter_drops_and_rewrites_in_every_split_and_moves_no_record(fresh):
    fresh.write("mine.py", FILTERS)
    before = {sample["record"]: sample["split"] for sample in fresh.job(sums(100), holdout=0.4).inspect()}
    job = fresh.job(holdout=0.4, filters=["mine:Clean"])
    after = {sample["record"]: sample["split"] for sample in job.inspect()}
    assert after.items() < before.items()
    assert {before[drop["record"]] for drop in job.drops()} == {"train", "held_out"}
    assert job.prepare()["records"]["dropped"] == {"round number": 20}
    assert [("Now" in "".join(texts), "Please" in "".join(texts)) for texts in job.texts().values()] == [
        (True, False)
    ] * 2
    assert "Please" in "".join(fresh.job(filters=[{"use": "mine:Clean", "word": "+"}]).texts()["train"])


def test_records_that_a_filter_makes_equal_are_duplicates(fresh):
    fresh.write("mine.py", FILTERS)
    job = fresh.job([chat("Please", "a"), chat("Now", "a")], filters=["mine:Clean"])
    assert job.prepare()["records"]["dropped"] == {"duplicate": 1}
    assert "returned NoneType" in fresh.job(filters=["mine:Forgetful"]).refusal()


def test_what_a_filter_returns_is_validated(fresh):
    fresh.write("mine.py", FILTERS)
    records = [
        chat("q", "a"),
        chat("q", "a", "r", "bad"),
        chat("q", "a", "s", "c"),
        chat("t", "bad"),
        *sums(200),
    ]
    job = fresh.job(records, filters=["mine:Censor"])
    assert job.trained()[0] == ["a<|im_end|>", "c<|im_end|>"]
    assert "after the filter mine:Censor, it has no assistant message" in str(job.drops())


def test_digits_in_quotes_are_compared_as_text(fresh):
    records = [chat("q", code, zip=code) for code in ("02134", "2134")]
    assert fresh.job(records, sources=[{"path": "data.jsonl", "where": {"zip": "02134"}}]).trained() == [
        ["02134<|im_end|>"]
    ]
