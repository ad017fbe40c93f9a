import copy
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.plugin import Invalid, Notes
from headrace.plugin.registry import list_installed
from headrace.shards.unread import MAX_PATHS, split_notes
from tests.evaluation.nights import TRAIN
from tests.plugins.chat import layouts
from tests.plugins.chat.test_layouts import parse, share_gpt
from tests.plugins.music.data import note, tune
from tests.plugins.retrieval.data import beir
from tests.support import chat, sums

LOGPROBS = {"content": [{"token": "a", "logprob": -1.0}]}
SAMPLED = {"role": "assistant", "content": "a", "logprobs": LOGPROBS}
IMAGE = {"type": "image_url", "image_url": {"url": "a.png"}}
NOT_ONE_RECORD = ("otlp", "openai batch", "anthropic batch")
RECORDS = {
    "chat": [
        *(records[-1] for name, records in layouts.LAYOUTS.items() if name not in NOT_ONE_RECORD),
        layouts.PREFERENCE,
        share_gpt(("human", "q"), ("gpt", "a")),
        chat({"role": "user", "content": [IMAGE, {"type": "text", "text": "q"}]}, "a"),
        {
            "prompt": "<image>q",
            "completion": "a",
            "images": [{"path": "a.png"}],
            "history": chat("q", "a")["messages"],
        },
        {"instruction": "q", "input": "", "output": "a"},
        {"text": "a"},
    ],
    "text": [{"text": "a"}],
    "retrieval": [
        {"query": "q", "pos": ["a"], "neg": ["b"]},
        {
            "query": "q",
            "positive_passages": [{"title": "t", "text": "a"}],
            "negative_passages": [{"text": "b"}],
        },
        {"text": "a"},
    ],
    "rollouts": [
        chat("q", SAMPLED, reward=1, tools=layouts.TOOLS),
        {"reward": 1, "calls": [layouts.logged([*chat("q")["messages"], SAMPLED], tools=layouts.TOOLS)]},
        {
            "reward": 1,
            "responses_create_params": {"input": layouts.RESPONSES[:1]},
            "response": {"output": layouts.RESPONSES[1:]},
        },
    ],
    "preference": [
        {"prompt": chat("q")["messages"], "chosen": {"role": "assistant", "content": "a"}, "rejected": "b"},
        {"chosen": chat("q", "a")["messages"], "rejected": chat("q", "b")["messages"]},
        {"prompt": "q", "response_a": "a", "response_b": "b", "winner": "a"},
        {"prompt": "q", "replies": [{"text": "a", "rating": 2}, {"text": "b", "rating": 1}]},
        chat("q", "a", label=True),
    ],
    "prompts": [{"prompt": chat("q")["messages"], "answer": "a"}, chat("q", "a")],
    "music": [tune(accomps=[[note(0, 40)]])],
}
RECORDS["reranking"] = RECORDS["retrieval"]
# What is within these is data: it goes to the template as it is, whatever its keys.
PASSED_WHOLE = {"arguments", "args", "parameters", "input_schema", "json"}


def iter_objects(value, key=""):
    """Every object in which a key has a meaning of its own, and is not an id or data."""
    if key in PASSED_WHOLE or value in (layouts.ARGUMENTS, {"output": layouts.RESULT}):
        return
    if isinstance(value, dict) and value.get("id") != "other":  # a branch that is left out, and counted
        if "other" not in value:
            yield value
        for name, item in value.items():
            yield from iter_objects(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from iter_objects(item, key)


def find_unread(kind, record, **options):
    plugin, notes = list_installed("kind")[kind].load(), Notes()
    plugin.parse(record, plugin.Options(**options), notes)
    return split_notes(+notes)[1]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("x"), inner, max_size=1),
    max_leaves=3,
)


@pytest.mark.parametrize("kind", list_installed("kind"))
@settings(max_examples=12)
@given(key=st.from_regex(r"z[a-zA-Z_ é-]{0,6}z", fullmatch=True), value=VALUES)
def test_a_key_that_is_added_anywhere_is_reported(kind, key, value):
    for valid in json.loads(json.dumps(RECORDS[kind])):
        before = find_unread(kind, valid)
        first = int(kind == "prompts")  # a prompt's own keys all go to the scorers
        for number in range(first, len(list(iter_objects(valid)))):
            record = copy.deepcopy(valid)
            list(iter_objects(record))[number][key] = value
            given_record = copy.deepcopy(record)
            added = find_unread(kind, record).keys() - before.keys()
            assert added, record
            assert all(key in path.replace("[]", "").split(".") for path in added), added
            assert record == given_record


def test_paths_are_spelt_as_in_the_record_and_counted_once_for_each():
    record = {
        "Data": {
            "Turns": [{"role": role, "content": "a", "User Rating": 1} for role in ("user", "gpt")],
            "x": [{"y": 1}],
        }
    }
    assert find_unread("chat", record, fields={"messages": "data.turns"}) == {
        "Data.Turns[].User Rating": 1,
        "Data.x[].y": 1,
    }


def test_a_key_that_a_mapping_hides_is_unread_and_a_group_is_not():
    record = {"prompt": "q", "completion": "old", "fixed": "new", "user": 7}
    assert find_unread("chat", record, fields={"completion": "fixed", "group": "user"}) == {"completion": 1}


def test_an_error_names_the_user_s_key():
    with pytest.raises(Invalid) as caught:
        parse({"question": "q", "reply": "a"}, fields={"prompt": "question", "completion": "answer"})
    assert caught.value.detail == "it lacks `answer`; the record has 'question', 'reply'"


def test_a_mapping_that_is_not_used_is_an_error(fresh):
    message = fresh.job([chat("q", "a", body="b")], fields={"messages": "messages", "text": "body"}).refusal()
    assert "`fields` reads text from 'body', which its layout has no use for" in message


def test_they_are_shown_everywhere_and_a_new_one_is_a_warning(fresh, capsys):
    from headrace.cli.main import main

    fresh.job([each | {"id": n} for n, each in enumerate(sums(20))], seq_len=96, train=TRAIN)
    report = fresh.report("run")
    assert (report["unread_keys"], report["warnings"]) == ({"id": 20}, [])
    assert "unread key: id" in Path(report["report"]).read_text()

    fresh.write("data.jsonl", [each | {"id": 1, "meta": {"thumbs": "down"}} for each in sums(20)])
    result = fresh.cli("prepare")
    assert "20  unread key: meta.thumbs" in result.out
    assert "new keys that are not read: 'meta.thumbs'" in result.err
    assert fresh.prepare()["sources"]["data.jsonl"]["unread_keys"] == {"id": 20, "meta.thumbs": 20}
    assert fresh.report("run")["model"] == report["model"]

    flags = ["-o", str(fresh.folder / "new.yaml"), "--model", str(fresh.model), "--workers", "1"]
    assert main(["init", str(fresh.folder / "data.jsonl"), *flags]) == 0
    assert "unread key: meta.thumbs" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        (["meta", "messages[].id"], ["metal"]),
        (["Meta.A", "*.id"], ["meta.b", "metal"]),
        (["messages.id", "met*"], []),
    ],
)
def test_ignore_silences_a_key_and_all_within_it(fresh, ignore, left):
    record = chat({"role": "user", "content": "q", "id": 1}, "a", meta={"a": 1, "b": 2}, metal=3)
    assert (
        list(fresh.job([record], sources=[{"path": "data.jsonl", "ignore": ignore}]).prepare()["unread_keys"])
        == left
    )


def test_an_object_that_is_keyed_by_ids_does_not_hide_the_others(fresh):
    records = [each | {"seen": {f"user{n}": 1}} for n, each in enumerate(sums(2 * MAX_PATHS))]
    records[-1]["thumbs"] = "down"
    assert fresh.job(records).prepare()["unread_keys"] == {"seen.*": 2 * MAX_PATHS, "thumbs": 1}


def test_a_collection_reports_the_keys_of_its_files_and_takes_no_fields(search):
    beir(search, {}, {"1": "q"}, train="1\ta\t1\n")
    search.write("set/corpus.jsonl", [{"_id": "a", "text": "apple", "metadata": {"url": "x"}}])
    assert search.prepare()["unread_keys"] == {"corpus.metadata.url": 1}
    assert "nothing to map" in search.job(sources=[{"path": "set", "fields": {"pos": "x"}}]).refusal()
