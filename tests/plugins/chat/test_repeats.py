"""Logs that repeat a conversation at every turn."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.plugins.chat.layouts import logged
from tests.support import chat, stock_templates


def through(path):
    """A chat whose turns are named for the branch that leads to them."""
    return chat(*(f"{side}{path[: n + 1]}" for n in range(len(path)) for side in "qa"))


def trained(project):
    return Counter(span.removesuffix("<|im_end|>") for spans in project.trained() for span in spans)


@settings(max_examples=25)
@given(
    st.lists(st.text("xy", min_size=1, max_size=4), min_size=1, max_size=4),
    st.booleans(),
    st.sampled_from(["trim", "drop"]),
    st.randoms(use_true_random=False),
)
def test_every_reply_of_any_tree_is_trained_once(fresh, leaves, as_requests, overlong, random):
    paths = sorted({leaf[: n + 1] for leaf in leaves for n in range(len(leaf))})
    records = [logged(through(path)["messages"]) if as_requests else through(path) for path in paths]
    records += records[:2]
    random.shuffle(records)
    assert trained(fresh.job(records, overlong=overlong)) == {f"a{path}": 1 for path in paths}


def test_a_log_in_several_parts_becomes_one_sample_and_status_knows_it(fresh, monkeypatch):
    monkeypatch.setattr("headrace.plugins.sources.streams.PART_BYTES", 100)
    monkeypatch.setattr("headrace.shards.parts.PART_BYTES", 100)
    report = fresh.job([through("x" * n) for n in range(1, 6)]).prepare()
    assert report["parts"]["built"] > 2
    assert (report["samples"], report["records"]["dropped"]) == (1, {"continued by another record": 4})
    assert fresh.report("status")["sources"]["data.jsonl"]["would_build"] == {}


def test_a_turn_that_was_left_out_stays_context(fresh):
    records = [logged(through(path)["messages"]) | {"ok": path != "xx"} for path in ("x", "xx", "xxx")]
    job = fresh.job(records, sources=[{"path": "data.jsonl", "where": {"ok": True}}])
    assert trained(job) == {"ax": 1, "axxx": 1}


def test_a_reply_whose_reasoning_the_next_line_lacks_is_trained_with_it(project):
    first = chat("qx", {"role": "assistant", "content": "ax", "reasoning": "why"})
    spans = project.job([first, through("xx")], chat_template=stock_templates()["qwen3"]).trained()
    assert [["why" in span, "axx" in span] for each in spans for span in each] == [
        [True, False],
        [False, True],
    ]


@pytest.mark.parametrize(
    ("records", "keys"),
    [
        ([through("xx"), through("xy")], {}),
        ([through("x"), through("xx")], {"dedup": "none"}),
    ],
)
def test_other_records_are_left_as_they_are(fresh, records, keys):
    assert trained(fresh.job(records, **keys))["ax"] == 2


def test_a_job_that_is_split_by_record_keeps_every_line(fresh):
    job = fresh.job([through("x"), through("xx")], holdout_by="record")
    assert trained(job) == {"ax": 2, "axx": 1}
