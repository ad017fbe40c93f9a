import json

import botocore.session
import pytest
from botocore.validate import validate_parameters

from headrace.plugin import Drop, Invalid, Notes
from tests import tiny
from tests.plugins.chat import layouts
from tests.plugins.chat.layouts import LAYOUTS, completion, logged
from tests.plugins.chat.test_layouts import ANSWER, parse
from tests.support import Project, chat, jsonl, stock_templates


@pytest.fixture(scope="module", params=["qwen3", "gptoss"])
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vendors")
    tiny.tokenizer_for(stock_templates()[request.param].read_text()).save_pretrained(folder / "model")
    project = Project(folder, folder / "store", folder / "model")
    return lambda records: project.job(records, seq_len=4096)


def tokens(project):
    return [(sample["input_ids"], sample["trained"]) for sample in project.inspect()]


@pytest.mark.parametrize("name", list(LAYOUTS)[1:])
def test_every_layout_gives_the_same_tokens_and_has_no_unread_key(job, name):
    expected = tokens(job(LAYOUTS["openai"]))
    trained = "".join(text for _, spans in expected for text in spans)
    assert all(
        trained.count(text) == 1 for text in ("Ask the table.", "Westport", "That is the", "At 14:05.")
    )
    assert tokens(job(LAYOUTS[name])) == expected
    assert list(job(LAYOUTS[name]).prepare()["unread_keys"]) == ["spanId"] * (name == "otlp")


def test_a_preference_pair_gives_the_same_tokens_and_trains_its_preferred_output(job):
    ids, trained = tokens(job(LAYOUTS["openai"]))[-1]
    assert tokens(job([layouts.PREFERENCE])) == [(ids, trained[-1:])]


def test_the_bedrock_sample_fits_the_published_service_model():
    operation = (
        botocore.session.get_session().get_service_model("bedrock-runtime").operation_model("Converse")
    )
    validate_parameters(LAYOUTS["bedrock"][0] | {"modelId": "any"}, operation.input_shape)
    assert len(parse(LAYOUTS["bedrock"][0]).messages) == 5


@pytest.mark.parametrize("name", ["gemini", "chatgpt", "otlp", "openai batch", "anthropic log"])
def test_init_recognises_them(fresh, name, capsys):
    from headrace.cli.main import main

    text = jsonl(LAYOUTS[name])
    path = fresh.write(
        "data.jsonl",
        "".join(text.replace("Westport", f"pier {n}").replace("request-", f"{n}-") for n in range(8)),
    )
    assert (
        main(
            [
                "init",
                str(path),
                "-o",
                str(fresh.file),
                "--model",
                str(fresh.model),
                "--json",
                "--workers",
                "1",
            ]
        )
        == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert (result["keys"]["kind"], result["records"]["kept"] + result["records"]["held_out"]) == ("chat", 8)


QUESTION = chat("q")["messages"]


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        (completion(ANSWER, "length"), "reply was cut off"),
        (completion(ANSWER, "content_filter"), "reply was cut off"),
        ({"role": "assistant", "content": "a", "stop_reason": "max_tokens"}, "reply was cut off"),
        ({"candidates": [{"finishReason": "SAFETY"}]}, "reply was cut off"),
        ({"output": {"message": ANSWER}, "stopReason": "guardrail_intervened"}, "reply was cut off"),
        ({"status": "incomplete", "output": []}, "reply was cut off"),
        ({"message": ANSWER, "done_reason": "length"}, "reply was cut off"),
        ({"error": {"message": "Slow down."}}, "request failed"),
        ({"status_code": 429, "body": {}}, "request failed"),
        ({"promptFeedback": {"blockReason": "SAFETY"}}, "request failed"),
        (None, "request without a response"),
    ],
)
def test_a_request_that_did_not_end_well_is_dropped_and_is_not_invalid(response, reason):
    with pytest.raises(Drop) as caught:
        parse({"request": {"messages": QUESTION}, "response": response})
    assert (type(caught.value), caught.value.reason) == (Drop, reason)


def test_a_log_in_a_table_may_hold_both_sides_as_text():
    record = {key: json.dumps(value) for key, value in logged([*QUESTION, ANSWER]).items()}
    assert (
        parse(record) == parse({"request": {"messages": QUESTION}, "response": "a"}) == parse(chat("q", "a"))
    )


def test_a_reply_is_joined_to_the_prefill_in_its_request():
    assert parse(logged([*chat("q", "{")["messages"], ANSWER])) == parse(chat("q", "{a"))


@pytest.mark.parametrize(
    "keys",
    [
        {"masked": True},
        {"step_loss_mask": 0},
        {"loss_scale": 0},
        {"training": "FALSE"},
        {"finish_reason": "length"},
        {"truncated": True},
    ],
)
def test_every_spelling_of_a_mask_leaves_a_reply_as_context(keys):
    assert parse(chat("q", ANSWER | keys, "q", "a")).reply_indices() == [3]


@pytest.mark.parametrize(
    "reply",
    [
        ANSWER | {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]},
        {"role": "assistant", "content": [{"type": "text", "text": "a", "train": False}]},
    ],
)
def test_a_mask_within_a_reply_is_refused(reply):
    with pytest.raises(Invalid, match="whole repl"):
        parse(chat("q", reply))


def test_weights_of_a_record_and_of_its_reply_multiply():
    assert parse(chat("q", ANSWER | {"loss_scale": 2}, weight="1.5")).messages[1].weight == 3


def test_a_mapped_label_may_be_thumbs_and_is_never_guessed():
    assert parse(chat("q", "a", thumbs="Up"), fields={"label": "thumbs"}) == parse(chat("q", "a"))
    with pytest.raises(Drop, match="its `thumbs` is down"):
        parse(chat("q", "a", thumbs="down"), fields={"label": "thumbs"})
    with pytest.raises(Invalid, match="its `stars` is 3"):
        parse(chat("q", "a", stars=3), fields={"label": "stars"})


def test_a_cited_phrase_stays_in_its_sentence():
    parts = [
        {"type": "text", "text": "It is ("},
        {"type": "text", "text": "blue", "citations": [{"n": 1}]},
        {"type": "text", "text": ")."},
    ]
    assert parse(chat("q", {"role": "assistant", "content": parts})).messages[1].content == "It is (blue)."


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QUJD"}},
        {"image": {"format": "png", "source": {"bytes": "QUJD"}}},
        {"inlineData": {"mimeType": "image/png", "data": "QUJD"}},
        {"type": "blob", "modality": "image", "mime_type": "image/png", "content": "QUJD"},
        {"type": "image", "base64": "QUJD", "mime_type": "image/png"},
    ],
)
def test_every_vendor_s_image_is_read(part):
    (image,) = parse(chat({"role": "user", "content": [part, "q"]}, "a")).messages[0].images
    assert image.source == "data:;base64,QUJD"


def test_a_tree_that_names_no_branch_is_refused_unless_it_has_only_one():
    nodes = layouts.linked(layouts.OPENAI)
    with pytest.raises(Invalid, match="2 branches"):
        parse({"messages": nodes})
    assert parse({"messages": nodes[-2::-1]}) == parse({"messages": layouts.OPENAI})


def test_calls_that_disagree_with_the_tools_are_counted():
    def call(name, **arguments):
        return {"name": name, "arguments": arguments}

    calls = [call("tide", harbour="x"), call("tide", harbour=1), call("tide"), call("other")]
    notes = Notes()
    parse(chat("q", {"role": "assistant", "tool_calls": calls}, tools=layouts.TOOLS), notes)
    assert notes["calls whose arguments break their tool's schema"] == 2
    assert notes["calls to a tool that is not declared"] == 1


class TestBatches:
    @staticmethod
    def write(project, requests, results, *replies):
        ids = [{"custom_id": f"request-{number}"} for number in range(len(replies))]
        project.write(
            requests, [each | {"body": chat(f"To {reply}")} for each, reply in zip(ids, replies, strict=True)]
        )
        bodies = [{"response": {"body": completion(ANSWER | {"content": reply})}} for reply in replies]
        project.write(results, [each | body for each, body in zip(ids, bodies, strict=True)][::-1])

    @pytest.mark.parametrize(
        "names",
        [
            ("d/1/a.jsonl", "d/1/b.jsonl", "d/2/a.jsonl", "d/2/b.jsonl"),
            ("d/in/mon.jsonl", "d/out/mon.jsonl", "d/tue_input.jsonl", "d/tue_output.jsonl"),
        ],
    )
    def test_ids_that_recur_are_joined_within_their_batch(self, fresh, names):
        self.write(fresh, *names[:2], "a", "b")
        self.write(fresh, *names[2:], "c")
        texts = fresh.job(sources=["d"]).texts()["train"]
        assert [
            f"To {reply}<|im_end|>\n<|im_start|>assistant\n{reply}" in text
            for reply, text in zip("abc", texts, strict=True)
        ] == [True] * 3
        assert fresh.prepare()["records"]["read"] == 3

    def test_a_pairing_that_is_unclear_is_refused(self, fresh):
        self.write(fresh, "d/a.jsonl", "d/b.jsonl", "a")
        self.write(fresh, "d/c.jsonl", "d/d.jsonl", "c")
        assert "a folder of their own" in fresh.job(sources=["d"]).refusal()

    @pytest.mark.parametrize(
        ("name", "advice"), [("a.jsonl", "in one source"), ("b.jsonl", "not in this source")]
    )
    def test_one_file_alone_says_what_is_missing(self, fresh, name, advice):
        self.write(fresh, "a.jsonl", "b.jsonl", "a")
        assert advice in fresh.job(sources=[name]).refusal()

    def test_gemini_s_files_are_joined_by_key(self, fresh):
        fresh.write("d/a.jsonl", [{"key": "k", "request": {"contents": [{"parts": [{"text": "q"}]}]}}])
        reply = {"candidates": [{"content": {"role": "model", "parts": [{"text": "a"}]}}]}
        fresh.write("e/b.jsonl", [{"key": "k", "response": reply}])
        assert fresh.job(sources=["?/*.jsonl"]).trained() == [["a<|im_end|>"]]
        assert "in another folder" in "".join(fresh.prepare()["notes"])
