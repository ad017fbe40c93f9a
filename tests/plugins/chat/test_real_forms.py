"""Forms that the vendors' libraries really write, and records that only resemble a vendor's."""

import json

import pytest

from headrace.plugin import Drop, Notes
from headrace.plugins.language.documents import Document
from tests.plugins.chat import layouts
from tests.plugins.chat.layouts import completion
from tests.plugins.chat.test_layouts import ANSWER, parse
from tests.support import chat, stock_templates

QUESTION = chat("q")["messages"]
HUMAN, AI = {"type": "human", "content": "q"}, {"type": "ai", "content": "a"}


def span(**attributes):
    reply = {"gen_ai.completion.0.role": "assistant", "gen_ai.completion.0.content": "a"}
    return {
        "attributes": {"gen_ai.prompt.0.role": "user", "gen_ai.prompt.0.content": "q"} | reply | attributes
    }


def export(*replies, **keys):
    """A conversation of ChatGPT's export. A reply is a text and further keys. `keys` are the user's."""
    turns = [("user", "q", keys), *(("assistant", *reply) for reply in replies)]
    messages = [{"author": {"role": role}, "content": {"parts": [text]}} | more for role, text, more in turns]
    nodes = {
        str(n): {"parent": str(n - 1) if n else None, "message": each} for n, each in enumerate(messages)
    }
    return {"mapping": nodes}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": repr(QUESTION), "response": repr(completion(ANSWER))},
        {"messages": repr(QUESTION), "response": repr(ANSWER)},
        {"messages": QUESTION, "choices": json.dumps(completion(ANSWER)["choices"])},
        {"prompt": "q", "completion": repr(ANSWER)},
        {"prompt": "q", "output": "b", "chosen": "a"},
        {"inputs": {"messages": [[HUMAN]]}, "outputs": {"generations": [[{"text": "a", "message": AI}]]}},
        {"inputs": {"messages": [HUMAN]}, "outputs": {"messages": [HUMAN, AI]}},
        {"messages": [each | {"parent_id": "thread"} for each in chat("q", "a")["messages"]]},
        {
            "conversations": [
                {"from": "human", "value": "q"},
                {"type": "message", "from": "gpt", "value": "a"},
            ]
        },
        chat("q", ANSWER | {"type": "system"}),
        chat("q", "a", weight="70 kg", reasoning=float("nan")),
        span(**{"gen_ai.prompt.0.content": '[{"type": "text", "text": "q"}]'}),
        export(
            ("Searching", {"metadata": {"is_visually_hidden_from_conversation": True}}),
            ("a\u30103\u2020source\u3011", {}),
        ),
    ],
)
def test_each_is_one_question_and_its_answer(record):
    assert parse(record) == parse(chat("q", "a"))


@pytest.mark.parametrize(
    "record",
    [
        export(("why", {"channel": "analysis"}), ("a", {"channel": "final"})),
        chat("q", ANSWER | {"type": "message", "reasoning_content": "why"}),
        span(
            **{"gen_ai.completion.0.role": "thinking", "gen_ai.completion.0.content": "why"},
            **{"gen_ai.completion.1.role": "assistant", "gen_ai.completion.1.content": "a"},
        ),
    ],
)
def test_each_has_its_reasoning(record):
    assert parse(record) == parse(chat("q", ANSWER | {"reasoning": "why"}))


@pytest.mark.parametrize(
    "text",
    [
        '[{"entity": "GPT-4", "type": "MODEL"}]',
        '[{"text": "Ann", "type": "human"}]',
        "[{'name': 'bob', 'role': 'user'}]",
        '{"city": "Oslo", "content": "a", "role": "user"}',
    ],
)
def test_an_answer_in_json_stays_text(text):
    for record in ({"prompt": "q", "completion": text}, {"request": chat("q"), "response": text}):
        assert parse(record) == parse(chat("q", text))


@pytest.mark.parametrize("keys", [{"params": {"n": 1}}, {"attributes": {"n": 1}, "context": "x"}])
def test_a_document_with_a_vendor_s_key_stays_a_document(keys):
    assert parse({"text": "a"} | keys) == Document("a")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (chat("q", "old", "q", response=None, error="timeout"), "timeout"),
        (chat("q", "old", "q", response=None), "its `response` is empty"),
        (span(**{"error.type": "APIConnectionError"}), "APIConnectionError"),
        (span() | {"status": {"code": 2}}, "status is ERROR"),
        ({"request": chat("q"), "response": ANSWER | {"stop_reason": "pause_turn"}}, "'pause_turn'"),
        ({"request": {"input": "q", "conversation": "conv_1"}, "response": "a"}, "`conversation`"),
        (export(("a", {}), metadata={"attachments": [{"name": "a.pdf"}]}), "has a file"),
    ],
)
def test_what_failed_or_lacks_its_context_is_dropped(record, cause):
    with pytest.raises(Drop, match=cause) as caught:
        parse(record)
    assert type(caught.value) is Drop


def test_an_unknown_reason_for_stopping_is_reported():
    notes = Notes()
    parse(chat("q", ANSWER | {"finish_reason": "tired"}, "q", ANSWER | {"finish_reason": "stop"}), notes)
    assert notes["unread key: messages[].finish_reason"] == 1


def test_items_with_different_weights_are_different_replies():
    bad, good = ({"type": "message", "role": "assistant", "content": text} for text in ("bad", "good"))
    assert parse(chat("q", bad | {"weight": 0}, good)).reply_indices() == [2]


def test_langchain_s_parsed_call_replaces_the_one_that_was_streamed():
    streamed = {"type": "tool_use", "id": "t", "name": "tide", "input": {}}
    reply = AI | {"content": [streamed], "tool_calls": [{"id": "t", "name": "tide", "args": {"n": 1}}]}
    assert [call.arguments for call in parse(chat("q", reply)).messages[1].calls] == ['{"n":1}']


def test_a_gemini_reply_runs_on_within_a_sentence():
    parts = [{"text": text} for text in ("Hel", "lo.", "It is 3.", "14.")]
    record = {"contents": [{"parts": [{"text": "q"}]}, {"role": "model", "parts": parts}]}
    assert parse(record).messages[1].content == "Hello.\nIt is 3.14."


def test_a_dump_of_gemini_s_sdk_has_plain_tools():
    harbour = {"type": "STRING", "default": None, "any_of": None, "max_length": 9}
    schema = {"type": "OBJECT", "properties": {"max_depth": harbour}, "enum": None}
    tools = [{"function_declarations": [{"name": "tide", "behavior": None, "parameters": schema}]}]
    plain = {"type": "object", "properties": {"max_depth": {"type": "string", "maxLength": 9}}}
    assert parse(chat("q", "a", tools=tools)) == parse(
        chat("q", "a", tools=[{"name": "tide", "parameters": plain}])
    )


def test_results_out_of_order_are_counted():
    calls = [{"id": name, "name": "tide", "arguments": {}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "ba"]
    notes = Notes()
    parse(chat("q", {"role": "assistant", "tool_calls": calls}, *results, ANSWER, tools=layouts.TOOLS), notes)
    assert notes["tool results that come before an earlier call's"] == 1


def test_a_column_of_reasoning_stops_no_job_unless_it_is_mapped(project):
    records = [{"prompt": "q", "completion": "a", "reasoning": "why"}]
    assert project.job(records).trained() == [["a<|im_end|>"]]
    assert "cannot show" in "".join(project.prepare()["notes"])
    assert "why" in project.job(chat_template=stock_templates()["qwen3"]).trained()[0][0]
    assert "leaves out reasoning" in project.job(fields={"reasoning": "reasoning"}).refusal()


def test_pandas_index_does_not_hide_the_header_of_one_column(fresh):
    fresh.write("t.csv", f',messages\n0,"{[*QUESTION, ANSWER]}"\n')
    assert fresh.job(sources=["t.csv"]).trained() == [["a<|im_end|>"]]
