import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.chat.kind import Chat, ChatOptions
from tests.support import chat, real, stock_templates

SYSTEM = {"role": "system", "content": "s"}
PLAIN = {"messages": [SYSTEM, *chat("q", "a")["messages"]]}
FUNCTION = {"name": "f", "parameters": {"type": "object"}}
CALL = {"name": "f", "arguments": {"n": 1}}
ANSWER = {"role": "assistant", "content": "a"}
WITH_CALL = chat(
    "q",
    {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "r"},
    "a",
    tools=[{"type": "function", "function": FUNCTION}],
)


def parse(record, notes=None, **options):
    return Chat.parse(record, ChatOptions(**options), Notes() if notes is None else notes)


def share_gpt(*pairs, **keys):
    return {"conversations": [{"from": role, "value": value} for role, value in pairs], **keys}


@pytest.mark.parametrize(
    "record",
    [
        {"interactions": chat("q", "a")["messages"], "system_prompt": "s"},
        {"messages": json.dumps(PLAIN["messages"]), "tools": []},
        {
            "messages": [
                {"role": "Developer", "content": "s"},
                {"role": "user", "content": [{"type": "text", "text": "q"}]},
                ANSWER,
            ]
        },
        share_gpt(("system", "s"), ("human", "q"), ("gpt", "a"), tools=""),
        share_gpt(
            ("human", "q"),
            system="s",
            chosen={"from": "gpt", "value": "a"},
            rejected={"from": "gpt", "value": "b"},
        ),
        {"instruction": "q", "input": "", "output": "a", "system": "s", "text": "q a"},
        {"prompt": "q", "completion": "a", "system": "s"},
        {"prompt": PLAIN["messages"][:2], "completion": [ANSWER]},
        {"chosen": PLAIN["messages"], "rejected": []},
        {"messages": [*PLAIN["messages"], {"role": "user", "content": "unanswered"}], "label": True},
    ],
)
def test_every_layout_gives_the_same_conversation(record):
    assert parse(record) == parse(PLAIN)


@pytest.mark.parametrize(
    "record",
    [
        chat(
            "q",
            {"role": "assistant", "content": None, "function_call": CALL | {"arguments": '{"n": 1}'}},
            {"role": "function", "name": "f", "content": "r"},
            "a",
            functions=[FUNCTION],
        ),
        share_gpt(
            ("human", "q"),
            ("function_call", json.dumps(CALL)),
            ("observation", "r"),
            ("gpt", "a"),
            tools=json.dumps([FUNCTION]),
        ),
        {"interactions": WITH_CALL["messages"], "available_tools": WITH_CALL["tools"]},
        chat(
            "q",
            {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(CALL)}]},
            {"role": "tool", "content": [{"type": "text", "value": "r"}]},
            "a",
            tools=[FUNCTION],
        ),
    ],
)
def test_every_form_of_a_call_gives_the_same_conversation(record):
    assert parse(record) == parse(WITH_CALL)


def test_alpaca_joins_its_input_and_keeps_its_history():
    record = {"instruction": "q2", "input": "x", "output": "a2", "history": [["q1", "a1"]]}
    assert parse(record) == parse(chat("q1", "a1", "q2\n\nx", "a2"))


def test_fields_follow_paths_and_decide_the_layout():
    record = {"question": "q", "answers": {"text": ["a"]}, "messages": "other", "system": "s"}
    assert parse(record, fields={"prompt": "question", "completion": "answers.text.0"}) == parse(PLAIN)


def test_replies_within_a_prompt_are_context():
    assert parse({"prompt": chat("q1", "a1", "q2")["messages"], "completion": [ANSWER]}).reply_indices() == [
        3
    ]


def test_an_undesirable_answer_is_dropped_and_is_not_invalid():
    with pytest.raises(Drop, match="undesirable") as caught:
        parse(PLAIN | {"label": False})
    assert not isinstance(caught.value, Invalid)


def test_repairs_are_counted():
    notes = Notes()
    messages = parse(
        WITH_CALL | {"messages": [*WITH_CALL["messages"], {"role": "user", "content": "bye"}]}, notes
    ).messages
    assert messages[1].calls[0].id == messages[2].call_id != ""
    assert notes >= Notes({"missing call ids, made up": 1, "messages after the last reply, cut": 1})


def bad_call(**function):
    return chat("q", {"role": "assistant", "tool_calls": [{"function": function}]})


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (chat("q", {"role": "robot", "content": "a"}), "unknown role"),
        (chat("q"), "nothing to train on"),
        (chat("q", " "), "nothing to train on"),
        (chat("q", "a", "q", "", only_last=True), "nothing to train on"),
        (
            chat("q", {"role": "tool", "content": "r", "tool_call_id": "x"}, ANSWER),
            "tool result answers no call",
        ),
        (bad_call(name="f", arguments="{n: 1}"), "arguments are not JSON"),
        (bad_call(name="f", arguments="[1]"), "arguments are not a JSON object"),
        (bad_call(arguments="{}"), "call without a name"),
        (chat("q", "a", tools=[{"function": {"parameters": {}}}]), "tool without a name"),
        (chat("q", "a", tools=[{"name": "f", "parameters": []}]), "tool parameters are not an object"),
        (chat("q", ANSWER | {"weight": -1}), "bad weight"),
        (chat({"role": "user", "content": [{"type": "video"}]}, "a"), "unsupported content"),
        ({"question": "q"}, "unknown layout"),
        ([1], "not an object"),
    ],
)
def test_an_invalid_record_says_why(record, reason):
    with pytest.raises(Invalid) as caught:
        parse(record)
    assert caught.value.reason == reason
    assert caught.value.detail


_NAMES = """messages conversations role from value content tools tool_calls function name arguments
parameters id tool_call_id weight type text prompt completion instruction output history chosen label
system reasoning"""
_KEYS = st.sampled_from(_NAMES.split())
_LEAVES = st.sampled_from(
    [None, True, 0, 1.5, float("nan"), "", "user", "assistant", "tool", "function_call", "text", "{}", "[1]"]
)
_VALUES = st.recursive(
    _LEAVES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=4),
    max_leaves=8,
)
_MESSAGES = st.builds(
    lambda base, extra: base | extra,
    st.sampled_from(WITH_CALL["messages"]),
    st.dictionaries(_KEYS, _VALUES, max_size=2),
)


@settings(max_examples=400)
@given(
    st.dictionaries(_KEYS, _VALUES | st.lists(_MESSAGES, max_size=4), max_size=3)
    | st.fixed_dictionaries({"messages": st.lists(_MESSAGES, max_size=5)})
)
def test_any_json_gives_a_record_that_can_be_stored_or_a_reason(record):
    import msgspec

    with contextlib.suppress(Drop):
        parsed = parse(record)
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(parsed), type=Chat.record_type) == parsed


@pytest.mark.parametrize(
    ("name", "read", "dropped"),
    [
        ("llamafactory-demos/alpaca_en_demo.json", 999, {"duplicate": 14}),
        ("llamafactory-demos/alpaca_zh_demo.json", 1000, {"duplicate": 8}),
        ("llamafactory-demos/glaive_toolcall_en_demo.json", 300, {"duplicate": 35}),
        ("llamafactory-demos/dpo_en_demo.json", 300, {"duplicate": 5}),
        ("llamafactory-demos/kto_en_demo.json", 300, {"undesirable answer": 150}),
        ("llamafactory-demos/reason_tool_use_demo_50.part.jsonl", 49, {}),
        ("openai-cookbook/toy_chat_fine_tuning.jsonl", 5, {}),
        ("foundry-gsm8k-chat", 499, {}),
    ],
)
def test_real_files_are_accounted_for(project, name, read, dropped):
    project.job(sources=[real(f"chat/{name}")], chat_template=stock_templates()["qwen3"], seq_len=32768)
    kept = read - sum(dropped.values())
    assert project.prepare()["records"] == {"read": read, "kept": kept, "held_out": 0, "dropped": dropped}


def test_a_label_of_zero_is_a_verdict_only_where_fields_say_so():
    notes = Notes()
    assert parse(PLAIN | {"label": 0}, notes) == parse(PLAIN)
    assert any("label: 0" in note for note in +notes)
    with pytest.raises(Drop, match="undesirable"):
        parse(PLAIN | {"label": 0}, fields={"label": "label"})


def test_an_input_beside_a_prompt_is_joined_or_reported():
    record, notes = {"prompt": "q", "input": "x", "completion": "a"}, Notes()
    assert parse(record, fields={"input": "input"}) == parse(chat("q\n\nx", "a"))
    parse(record, notes)
    assert any("`input` is not used" in note for note in +notes)


def test_cells_of_a_table_may_hold_messages_and_flags_as_text():
    record = {
        "prompt": json.dumps(PLAIN["messages"][:2]),
        "completion": json.dumps([ANSWER]),
        "only_last": "TRUE",
    }
    assert parse(record) == parse(PLAIN | {"only_last": True})
    assert parse({"prompt": "q", "completion": '[{"role": "admin"}]'}).messages[1].content.startswith("[{")


@pytest.mark.parametrize("key", ["train", "loss"])
def test_a_message_can_opt_out_of_the_loss(key):
    assert parse(chat("q", ANSWER | {key: False}, "q", "a")).reply_indices() == [3]


@pytest.mark.parametrize("record", [ANSWER, {"text": "q", "completion": "a"}])
def test_a_piece_of_a_chat_is_not_trained_as_a_document(record):
    with pytest.raises(Invalid, match="unknown layout"):
        parse(record)


def test_the_text_and_the_call_of_one_reply_cannot_have_two_weights():
    record = share_gpt(("human", "q"), ("gpt", "a"), ("function_call", json.dumps(CALL)))
    record["conversations"][2]["weight"] = 0
    with pytest.raises(Invalid, match="two weights"):
        parse(record)


def test_a_mapped_key_that_no_record_has_is_refused(fresh):
    records = [{"prompt": "q", "completion": "a", "context": "s"}, {"prompt": "r", "completion": "a"}]
    assert fresh.job(records, fields={"system": "context"}).prepare()["samples"] == 2
    assert "from 'contxt', and no record has" in fresh.job(fields={"system": "contxt"}).refusal()
