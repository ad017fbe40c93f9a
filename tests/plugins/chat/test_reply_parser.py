"""Replies parse back to the calls that the stock templates have rendered."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.evaluation.examples import load_examples
from headrace.plugin.examples import Completion
from headrace.workspace import open_workspace
from tests import tiny
from tests.support import ROOT, Project, chat, real, stock_templates

FAMILIES = {
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_coder": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "llama3_2": "<|eot_id|>",
    "mistral_medium_3_5": "</s>",
    "gptoss": "<|return|>",
}
OTHERS = {"glm4_7": "<|observation|>", "gemma4": "<|tool_response>", "lfm2_2_5": "<|im_end|>"}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(st.characters(codec="utf-8")),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner, max_size=3),
    max_leaves=6,
)


def round_trip(project, family):
    """Return each held-out example with the tokens that training has for its reply, and the parser."""
    tokenizer = tiny.tokenizer_for(stock_templates()[family].read_text(), (FAMILIES | OTHERS)[family])
    tiny.save_model(project.folder / "model", tokenizer=tokenizer)
    manifest, samples = project.manifest(), project.ids()
    with open_workspace(project.file, project.store, workers=1) as workspace:
        from headrace.store.paths import to_store_path

        examples = load_examples(workspace, to_store_path(manifest))
        parse = examples.kind.create_parser(workspace.base_model, examples.examples)
    pairs = []
    for example, ids in zip(examples.examples, samples, strict=True):
        start = len(example.prompt_ids)
        assert ids[:start] == example.prompt_ids
        text = tokenizer.decode(ids[start : start + example.reference_tokens - 1])
        pairs.append((example, text, examples.kind.build_record(example)["reference"]))
    return pairs, parse


@pytest.mark.parametrize("family", FAMILIES)
def test_the_leaderboards_calls_parse_back(fresh, family):
    fresh.write("bfcl.py", (ROOT / "examples/bfcl/bfcl.py").read_text())
    answers = real("chat/bfcl/possible_answer/BFCL_v4_simple_python.json").as_uri()
    source = {"path": real("chat/bfcl/BFCL_v4_simple_python.json"), "role": "eval"}
    source["converter"] = {"use": "bfcl:Requests", "answers": answers}
    fresh.job(model="model", sources=[source], scorers=["tool_calls"], seq_len=8192, shuffle=False)
    pairs, parse = round_trip(fresh, family)
    assert len(pairs) == 400
    for example, text, reference in pairs:
        reply = parse(example, Completion(text))
        assert (reply.tool_calls, reply.content, reply.error) == (reference.tool_calls, "", ""), text


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    """For a family, one call as it is rendered, and a function that parses a text in its place."""

    @cache
    def build(family):
        call = {"type": "function", "function": {"name": "f", "arguments": {"a": 12345}}}
        parameters = {"type": "object", "properties": {"a": {"type": "integer", "description": "A."}}}
        tools = [
            {"type": "function", "function": {"name": "f", "description": "F.", "parameters": parameters}}
        ]
        folder = tmp_path_factory.mktemp(family)
        project = Project(folder, folder / "store", "model")
        record = chat("Go.", {"role": "assistant", "tool_calls": [call]}, tools=tools)
        project.job([record], sources=[{"path": "data.jsonl", "role": "eval"}], scorers=["tool_calls"])
        ((example, text, _),), parse = round_trip(project, family)
        return text, lambda text: parse(example, Completion(text))

    return build


@pytest.mark.parametrize("family", ["qwen2_5", "llama3_1", "mistral_medium_3_5", "gptoss"])
@settings(max_examples=40)
@given(value=JSON, data=st.data())
def test_any_argument_parses_back_and_any_text_gives_a_reply(probe, family, value, data):
    text, parse = probe(family)
    assert parse(text.replace("12345", json.dumps(value))).tool_calls == (("f", {"a": value}),)
    pieces = st.tuples(st.integers(0, len(text)), st.integers(0, len(text))).map(
        lambda ends: text[slice(*ends)]
    )
    garbled = "".join(data.draw(st.lists(pieces | st.text(max_size=3), max_size=4)))
    reply = parse(garbled)
    assert reply == garbled
    assert not (reply.error and reply.tool_calls)


@pytest.mark.parametrize("family", ["qwen2_5", "llama3_1", "mistral_medium_3_5", "gptoss"])
def test_a_call_that_is_cut_off_is_an_error_and_no_plain_answer(probe, family):
    text, parse = probe(family)
    assert "malformed" in parse(text.partition("345")[0]).error


@pytest.mark.parametrize("family", OTHERS)
def test_a_call_parses_back_in_the_other_formats(probe, family):
    text, parse = probe(family)
    assert parse(text).tool_calls == (("f", {"a": 12345}),)


def test_reasoning_is_split_from_the_answer(probe):
    harmony = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Four."
    for family, text in ("gptoss", harmony), ("qwen3", "<think>\nHm.\n</think>\n\nFour."):
        reply = probe(family)[1](text)
        assert (reply.reasoning, reply.content, reply.tool_calls) == ("Hm.", "Four.", ())
